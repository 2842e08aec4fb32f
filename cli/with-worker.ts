import type { Logger } from 'pino';
import { assertReachable } from '../activities/policy/http';
import { KubernetesProvider } from '../activities/sandbox/kubernetes/provider';
import { createProvider } from '../activities/sandbox/providers';
import type { Store } from '../store/store';
import { checkTools } from '../activities/tools/toolset';
import { variable } from '../system/variable';
import type { Temporal } from '../temporal/connect';
import { HostWorker } from '../workers/host/worker';
import type { Settings } from './options/settings';

/** Fails before anything has started if this host cannot make sandboxes, or use its tools. */
export async function checkHost(settings: Settings): Promise<void> {
  const provider = createProvider(settings.pool.sandbox, settings);
  await provider.check();
  if (provider instanceof KubernetesProvider) settings.pool.kubernetes = await provider.settled();
  await checkTools(settings.pool);
}

/** Fails early if nothing answers at the user's own endpoint, and lets the worker send it the user's key. */
export async function useEndpoint(baseUrl: string, { pool }: Settings): Promise<void> {
  await assertReachable(baseUrl);
  if (variable('OPENAI_API_KEY') !== undefined)
    pool.policy_keys = { [baseUrl]: 'OPENAI_API_KEY', ...pool.policy_keys };
}

export async function withWorker<T>(
  settings: Settings,
  temporal: Temporal,
  store: Store,
  log: Logger,
  use: (worker: HostWorker) => Promise<T>,
): Promise<T> {
  const worker = new HostWorker(settings, temporal, store, log);
  try {
    await worker.start(settings.pool);
    const { hostId: host, maxConcurrent: slots, pool } = settings;
    log.info(
      { host, slots, sandbox: pool.sandbox, task_queue: pool.task_queue, temporal_ui: temporal.uiUrl },
      'worker ready',
    );
    return await Promise.race([use(worker), worker.failure]);
  } finally {
    await worker.stop();
  }
}
