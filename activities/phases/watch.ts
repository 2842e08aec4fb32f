/** What a host answers about the trials that it is running. */
import { setTimeout as sleep } from 'node:timers/promises';
import { hasLabels } from '../../core/names';
import type { Entry } from '../../core/trajectory';
import { putGlimpse } from '../../store/live';
import { trajectoryIn, type Releaser } from './release';

const withoutTokens = (entry: Entry): Entry =>
  entry.type === 'reply' ? { ...entry, data: { ...entry.data, tokens: undefined } } : entry;

/** Leaves a trial's trajectory so far in the store under `key`, since it may be too large for a workflow's history. */
export async function shareTrajectory(host: Releaser, id: string, key: string): Promise<boolean> {
  const lease = host.leases.all(id).at(-1);
  if (!lease) return false;
  const trajectory = trajectoryIn(lease);
  const progress = host.phases.running().find((phase) => phase.lease.id === id)?.doings.now;
  await putGlimpse(host.store, key, {
    ...trajectory,
    entries: trajectory.entries.map(withoutTokens),
    progress,
  });
  return true;
}

/** Waits up to `ms` until no trial with these labels has a call of the policy under way. Gives how many still are. */
export async function awaitCalls(
  { phases }: Releaser,
  labels: Record<string, string>,
  ms: number,
): Promise<number> {
  for (const endsAt = Date.now() + ms; ; await sleep(25)) {
    const calls = phases.callsOf((lease) => hasLabels(lease.data.spec.labels, labels));
    if (calls === 0 || Date.now() >= endsAt) return calls;
  }
}
