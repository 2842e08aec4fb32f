import { setMaxListeners } from 'node:events';
import { Registry } from 'prom-client';
import { Shelf } from '../../activities/programs/shelf';
import { warningsFor } from '../../activities/sandbox/warnings';
import { TaskPins } from '../../activities/task/pin';
import type { Task } from '../../activities/task/task';
import { registryOf } from '../../activities/tools/registry';
import { Listing } from '../../client/listing';
import type { Trials } from '../../client/trials';
import { createLogger } from '../../system/log';
import { variable } from '../../system/variable';
import type { Temporal } from '../../temporal/connect';
import { createServer } from '../../workers/gateway/server';
import { listen } from '../../workers/http';
import { readServeSettings } from '../options/serve-settings';
import { readSettings } from '../options/settings';
import { nextSignal, withTrials } from '../session';
import { starterFor } from '../starting';

/** Requests under way get this long to end. One that is half sent, or whose answer nobody reads, never does. */
const CLOSING_MS = 10_000;

export async function main(
  _args: string[],
  flags: unknown,
  onReady?: (url: string) => void,
): Promise<number> {
  const settings = readSettings(flags, { waiting: true });
  const { host, port, worker, allowTaskUpload, ...gateway } = readServeSettings(
    flags,
    settings.pool.agent_config,
  );
  const log = createLogger(settings.logLevel);
  registryOf(settings.pool);
  // A worker's libraries take as long to load as all of the gateway's.
  const hosting = worker ? await import('../with-worker.js') : undefined;
  const stopped = nextSignal();
  const start = starterFor(flags, log, stopped);
  if (hosting) await start(() => hosting.checkHost(settings));
  const taskWarnings = async (task: Task): Promise<string[]> => {
    const { venueOf } = await import('../options/tasks.js');
    return warningsFor(task, gateway.miles.grading, venueOf(settings), settings.pool);
  };

  const serve = async (trials: Trials, { uiUrl, namespace }: Temporal, registry: Registry): Promise<void> => {
    const temporalUi = variable('TRIALFLOW_TEMPORAL_UI') ?? uiUrl;
    const closing = new AbortController();
    setMaxListeners(0, closing.signal);
    const server = createServer({
      ...gateway,
      trials,
      listing: new Listing(trials, settings.dataDir, (why) => log.warn(why), true),
      temporalUi: temporalUi && `${temporalUi}/namespaces/${encodeURIComponent(namespace)}/workflows`,
      timeouts: settings.timeouts,
      tasksDir: settings.tasksDir,
      pins: new TaskPins(trials.store, settings.dataDir),
      taskWarnings: allowTaskUpload ? taskWarnings : undefined,
      toolsPool: worker || settings.pool.tools_file !== undefined ? settings.pool : undefined,
      shelf: new Shelf(settings.dataDir),
      registry,
      log,
      closing: closing.signal,
    });
    const url = await listen(server, host, port);
    log.info({ url, dashboard: `${url}/ui` }, 'gateway ready');
    onReady?.(url);
    await stopped;
    closing.abort();
    const impatience = setTimeout(() => server.server.closeAllConnections(), CLOSING_MS);
    await server.close().finally(() => clearTimeout(impatience));
  };
  await withTrials(
    settings,
    (trials, temporal) =>
      hosting
        ? hosting.withWorker(settings, temporal, trials.store, log, ({ registry }) =>
            serve(trials, temporal, registry),
          )
        : serve(trials, temporal, new Registry()),
    (message) => log.warn(message),
    start,
  );
  return 0;
}
