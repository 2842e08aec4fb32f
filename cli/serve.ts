import { setMaxListeners } from 'node:events';
import { Registry } from 'prom-client';
import { registryOf } from '../activities/tools/registry';
import type { Trials } from '../client/trials';
import { createServer } from '../workers/gateway/server';
import { listen } from '../workers/http';
import { createLogger } from '../workers/log';
import { readServeSettings } from './serve-settings';
import { nextSignal, withTrials } from './session';
import { readSettings } from './settings';

export async function main(_args: string[], flags: unknown): Promise<number> {
  const settings = readSettings(flags, { waiting: true });
  const { host, port, worker, ...gateway } = readServeSettings(flags, settings.pool.agent_config);
  const log = createLogger(settings.logLevel);
  registryOf(settings.pool);
  // A worker's libraries take as long to load as all of the gateway's.
  const hosting = worker ? await import('./with-worker.js') : undefined;
  await hosting?.checkHost(settings);
  const stopped = nextSignal();

  const serve = async (trials: Trials, registry: Registry): Promise<void> => {
    const closing = new AbortController();
    setMaxListeners(0, closing.signal);
    const server = createServer({
      ...gateway,
      trials,
      timeouts: settings.timeouts,
      tasksDir: settings.tasksDir,
      toolsPool: worker || settings.pool.tools_file !== undefined ? settings.pool : undefined,
      registry,
      log,
      closing: closing.signal,
    });
    log.info({ url: await listen(server, host, port) }, 'gateway ready');
    await stopped;
    closing.abort();
    await server.close();
  };
  await withTrials(
    settings,
    (trials, temporal) =>
      hosting
        ? hosting.withWorker(settings, temporal, trials.store, log, ({ registry }) => serve(trials, registry))
        : serve(trials, new Registry()),
    (message) => log.warn(message),
  );
  return 0;
}
