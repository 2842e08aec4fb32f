/** What commands open, and close again however they end. */
import { openStore } from '../store/open';
import { Trials } from '../client/trials';
import { connectTemporal, type Temporal } from '../temporal/connect';
import type { Settings } from './options/settings';
import type { Starter } from './starting';

export async function withTrials<T>(
  settings: Settings,
  use: (trials: Trials, temporal: Temporal) => Promise<T>,
  notify: (message: string) => void = (message) => console.error(message),
  start: Starter = (step) => step(),
): Promise<T> {
  const store = await start(() => openStore(settings.trialsDir));
  const temporal = await start(() => connectTemporal(settings.dataDir, notify));
  try {
    return await use(new Trials(temporal.client, store, settings.pool.task_queue), temporal);
  } finally {
    await temporal.close();
  }
}

/** Resolves with the first of these signals. They no longer end the process, except for a second Ctrl-C. */
export function nextSignal(): Promise<NodeJS.Signals> {
  return new Promise((resolve) => {
    let firstAt: number | undefined;
    for (const name of ['SIGINT', 'SIGTERM', 'SIGHUP'] as const) {
      process.on(name, () => {
        // npm passes on the terminal's Ctrl-C, so one press can arrive twice.
        if (name === 'SIGINT' && firstAt !== undefined && Date.now() - firstAt > 500) process.exit(130);
        firstAt ??= Date.now();
        resolve(name);
      });
    }
  });
}
