import type { Host } from '../activities/host';
import { EARLY_CANCEL_MS, FILE } from '../activities/store/store';
import type { HostSettings } from './settings';

const DAY_MS = 86_400_000;

/** Removes finished trials and built images that are older than the settings allow. */
export async function applyRetention(
  host: Host,
  sandbox: string,
  { keepImagesDays, keepTrialsDays }: HostSettings,
): Promise<void> {
  const { store } = host;
  if (keepTrialsDays > 0) {
    const before = Date.now() - keepTrialsDays * DAY_MS;
    for (const file of [FILE.result, FILE.group, FILE.run])
      for (const { id, writtenAt } of await store.list(file)) if (writtenAt < before) await store.remove(id);
    for (const { id, writtenAt } of await store.list(FILE.cancelled)) {
      const neverCame = !(await store.get(id, FILE.result)) && !host.leases.trialIds().has(id);
      if (neverCame && writtenAt < before - EARLY_CANCEL_MS) await store.remove(id);
    }
  }
  if (keepImagesDays > 0) await host.provider(sandbox).prune(Date.now() - keepImagesDays * DAY_MS);
}
