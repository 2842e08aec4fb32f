import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { scaledAwayFrom } from '../../workers/host/stateful-set';
import type { HostWorker } from '../../workers/host/worker';
import { listen, liveRoute, metricsRoute } from '../../workers/http';
import { createLogger } from '../../system/log';
import { parseFlags, port } from '../options/flag-values';
import { nextSignal, withTrials } from '../session';
import { readSettings } from '../options/settings';
import { starterFor } from '../starting';
import { checkHost, withWorker } from '../with-worker';

const workerSchema = z.object({
  metricsPort: port.optional(),
  metricsHost: z.string(),
  statefulSet: z.string().optional(),
});

export async function main(_args: string[], flags: unknown): Promise<number> {
  const settings = readSettings(flags, { waiting: true });
  const { metricsHost, metricsPort, statefulSet } = parseFlags(workerSchema, flags);
  const log = createLogger(settings.logLevel);
  const isScaledAway = statefulSet === undefined ? undefined : await scaledAwayFrom(statefulSet, log);
  const stopped = nextSignal();
  const start = starterFor(flags, log, stopped);
  await start(() => checkHost(settings));

  const work = async (worker: HostWorker): Promise<void> => {
    let metrics: FastifyInstance | undefined;
    if (metricsPort !== undefined) {
      metrics = (await import('fastify')).fastify({ forceCloseConnections: true });
      metricsRoute(metrics, worker.registry);
      liveRoute(metrics);
      log.info({ url: await listen(metrics, metricsHost, metricsPort) }, 'metrics ready');
    }
    await stopped;
    if (isScaledAway) await worker.drainWhile(isScaledAway);
    await metrics?.close();
  };
  await withTrials(
    settings,
    ({ store }, temporal) => withWorker(settings, temporal, store, log, work),
    (message) => log.warn(message),
    start,
  );
  log.info('worker stopped; its trials resume when a worker starts on this data directory');
  return 0;
}
