import { activityInfo, ApplicationFailure } from '@temporalio/activity';
import { arraysFor, type Credited } from '../../core/credit/arrays';
import { clip, messageOf } from '../../core/errors';
import { forkedFrom, type Summary } from '../../core/outcome';
import type { Place } from '../../core/pool';
import type { TrialSpec } from '../../core/request';
import { summarize } from '../../core/summary';
import type { Trajectory } from '../../core/trajectory';
import { readLine } from '../../store/checkpoints';
import { FILE, readSequences, readTrajectory, type Store } from '../../store/store';
import { readCheckpoints, readRouting } from '../checkpoint/restore';
import type { Uploads } from '../checkpoint/uploads';
import { archiveTokens } from '../policy/tokens/archive';
import type { SandboxProvider, SandboxRef } from '../sandbox/sandbox';
import type { Lease } from '../state/lease';
import type { Leases } from '../state/leases';
import { sourceIn } from './checkpoints';
import { FAULT_DELAYS_MS, type PhaseRunner } from './runner';

const STOPPING_MS = 2000;
/** The longest that cleanup waits for checkpoints that are on their way to the store. */
const UPLOADING_MS = 30_000;

/** The host that cleans up. */
export interface Releaser {
  leases: Leases;
  phases: PhaseRunner;
  store: Store;
  uploads: Uploads;
  provider(place: Place): SandboxProvider;
}

/** Stops the trial's phases and removes its sandboxes. Safe to repeat. Returns how many there were. */
export async function destroySandboxes(host: Releaser, lease: Lease): Promise<number> {
  lease.fence.close();
  const provider = host.provider(lease.data.pool);
  const destroyAll = async (): Promise<SandboxRef[]> => {
    const listed = await provider.list(lease.id);
    await Promise.all(listed.map((ref) => provider.destroy(ref)));
    return listed;
  };
  // A phase that waits on a frozen or hanging sandbox ends only when that has gone.
  let early: Promise<unknown> | undefined;
  const impatience = setTimeout(() => void (early = destroyAll().catch(() => undefined)), STOPPING_MS);
  // This waits out a create that was interrupted, so that the list below is complete.
  await host.phases.stop(lease);
  clearTimeout(impatience);
  await early;
  const refs = await destroyAll();
  return refs.length;
}

/**
 * The same as an activity. An engine that stays down has stopped its containers, and the reaper removes them when it is back.
 * For a trial that may move, it gives the turns that were played.
 */
export async function destroyOrGiveUp(
  host: Releaser,
  lease: Lease | null,
  attempt: number,
): Promise<{ turns?: number }> {
  try {
    if (lease) await destroySandboxes(host, lease);
    if (!lease?.data.spec.checkpoints) return {};
    const patienceMs = Math.min(UPLOADING_MS, activityInfo().scheduleToCloseTimeoutMs / 4);
    await host.uploads.waitFor(sourceIn(lease), patienceMs);
    return { turns: summarize(trajectoryIn(lease)).turns };
  } catch (error) {
    const nextRetryDelay = FAULT_DELAYS_MS[attempt - 1];
    throw ApplicationFailure.create({
      message: clip(messageOf(error)),
      type: 'sandbox',
      nextRetryDelay,
      nonRetryable: nextRetryDelay === undefined,
    });
  }
}

const trajectoryOf = (
  { agent, policy, fork_of }: TrialSpec,
  record: Pick<Trajectory, 'tools' | 'entries' | 'retries'>,
): Trajectory => ({
  version: 1,
  agent: { name: agent.name, model: policy?.model },
  fork_of: fork_of && forkedFrom(fork_of),
  ...record,
});

export const trajectoryIn = (lease: Lease): Trajectory =>
  trajectoryOf(lease.data.spec, {
    tools: lease.markers.offeredTools(),
    entries: lease.readJournal().filter(({ type }) => type !== 'order'),
    retries: lease.outcomes.retries(),
  });

/** Moves the journal to the store, whatever the outcome. */
export async function archiveTrajectory(host: Releaser, lease: Lease): Promise<Summary> {
  const trajectory = trajectoryIn(lease);
  // Another attempt may have freed the slot while this one was reading it.
  if (!host.leases.get(lease.name)) return storedSummary(host, lease.id);
  await archiveTokens(host.store, lease.id, lease.data.spec, trajectory.entries, lease.markers);
  await host.store.put(lease.id, FILE.trajectory, JSON.stringify(trajectory));
  return summarize(trajectory);
}

/** The same for a trial that no host holds, as far as its checkpoints go. */
export async function archiveLine(store: Store, id: string, spec: TrialSpec): Promise<Summary> {
  const checkpoints = await readCheckpoints(store, (await readLine(store, id))?.points ?? []);
  const entries = checkpoints.flatMap((each) => each.entries);
  const trajectory = trajectoryOf(spec, { tools: checkpoints[0]?.tools, entries, retries: [] });
  const rows = await readRouting(store, checkpoints);
  await archiveTokens(store, id, spec, entries, {
    readRouting: (file) => Promise.resolve(rows.get(file) ?? Buffer.of()),
  });
  await store.put(id, FILE.trajectory, JSON.stringify(trajectory));
  return summarize(trajectory);
}

async function storedSummary(host: Releaser, id: string): Promise<Summary> {
  return summarize((await readTrajectory(host.store, id)) ?? { version: 1, entries: [], retries: [] });
}

async function describeArrays(
  host: Releaser,
  id: string,
  block: Credited,
): Promise<Summary['credit_arrays']> {
  const arrays = arraysFor(await readSequences(host.store, id), block)?.[0];
  if (!arrays) return undefined;
  return { block_tokens: arrays.block_tokens, scale: arrays.scale, capped: arrays.scale < 1 };
}

export async function releaseSlot(
  host: Releaser,
  id: string,
  lease: Lease | null,
  credited: Credited | undefined,
): Promise<Summary> {
  const summary = lease ? await archiveTrajectory(host, lease) : await storedSummary(host, id);
  for (const held of host.leases.all(id)) if (held.stay === lease?.stay) host.leases.free(held.name);
  return credited ? { ...summary, credit_arrays: await describeArrays(host, id, credited) } : summary;
}
