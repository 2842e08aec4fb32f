import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import type { HostWorker } from '../../workers/host/worker';
import { listen, metricsRoute } from '../../workers/http';
import { createLogger } from '../../system/log';
import { parseFlags, port } from '../options/flag-values';
import { nextSignal, withTrials } from '../session';
import { readSettings } from '../options/settings';
import { checkHost, withWorker } from '../with-worker';

const workerSchema = z.object({ metricsPort: port.optional(), metricsHost: z.string() });

export async function main(_args: string[], flags: unknown): Promise<number> {
  const settings = readSettings(flags, { waiting: true });
  const { metricsHost, metricsPort } = parseFlags(workerSchema, flags);
  const log = createLogger(settings.logLevel);
  await checkHost(settings);
  const stopped = nextSignal();

  const work = async ({ registry }: HostWorker): Promise<void> => {
    let metrics: FastifyInstance | undefined;
    if (metricsPort !== undefined) {
      metrics = (await import('fastify')).fastify({ forceCloseConnections: true });
      metricsRoute(metrics, registry);
      log.info({ url: await listen(metrics, metricsHost, metricsPort) }, 'metrics ready');
    }
    await stopped;
    await metrics?.close();
  };
  await withTrials(
    settings,
    ({ store }, temporal) => withWorker(settings, temporal, store, log, work),
    (message) => log.warn(message),
  );
  log.info('worker stopped; its trials resume when a worker starts on this data directory');
  return 0;
}
