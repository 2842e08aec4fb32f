import type { Client } from '@temporalio/client';
import type { Host } from '../../activities';
import { GROUP_WORKFLOW, TRIAL_WORKFLOW } from '../../core/names';
import type { Place } from '../../core/pool';
import { nullIfDamaged, passOver } from '../../core/stored';
import { removeWithCheckpoints } from '../../store/checkpoints';
import { pruneLive } from '../../store/live';
import { EARLY_CANCEL_MS, FILE, readResult } from '../../store/store';
import { removeTask, tasksUnusedSince } from '../../store/tasks';
import { openQuery } from '../../temporal/visibility';
import type { HostSettings } from './settings';

const DAY_MS = 86_400_000;

/** A submitter pins a task a moment before it starts the workflow, and clocks differ. */
const SUBMITTING_MS = 60_000;

/** Removes finished trials, tasks and built images that are older than the settings allow. */
export class Retention {
  /** The task of each stored result, so that none is read twice. */
  private readonly taskOf = new Map<string, string | undefined>();

  constructor(
    private readonly host: Pick<Host, 'store' | 'leases' | 'taskCache' | 'provider'>,
    private readonly client: Client,
    private readonly settings: Pick<HostSettings, 'keepImagesDays' | 'keepTrialsDays'>,
  ) {}

  async apply(place: Place): Promise<void> {
    const { keepImagesDays, keepTrialsDays } = this.settings;
    await pruneLive(this.host.store);
    if (keepTrialsDays > 0) {
      const before = Date.now() - keepTrialsDays * DAY_MS;
      await this.removeTrials(before);
      // A result of a later version may refer to any task.
      await this.removeTasks(before).catch(passOver(() => undefined));
    }
    if (keepImagesDays > 0) {
      const before = Date.now() - keepImagesDays * DAY_MS;
      await this.removeCopies(before);
      await this.host.provider(place).prune(before);
    }
  }

  /** This host's unpacked tasks that no lease holds. Gives their number. */
  removeCopies(before: number): Promise<number> {
    const held = this.host.leases.all().map(({ data }) => data.task_dir);
    return this.host.taskCache.prune(before, held);
  }

  private async removeTrials(before: number): Promise<void> {
    const { store, leases } = this.host;
    for (const file of [FILE.result, FILE.group, FILE.run])
      for (const { id, writtenAt } of await store.list(file))
        if (writtenAt < before) await removeWithCheckpoints(store, id);
    for (const { id, writtenAt } of await store.list(FILE.cancelled)) {
      const neverCame = !(await store.has(id, FILE.result)) && !leases.trialIds().has(id);
      if (neverCame && writtenAt < before - EARLY_CANCEL_MS) await store.remove(id);
    }
  }

  /** Those that no result or unfinished trial refers to, and that were last used `before`. */
  async removeTasks(before: number): Promise<{ count: number; bytes: number }> {
    const { store } = this.host;
    const freed = { count: 0, bytes: 0 };
    if ((await tasksUnusedSince(store, before)).length === 0) return freed;
    // An unfinished trial or group pinned its task as it began. One that ends now has its result listed below.
    let unusedSince = before;
    for (const type of [TRIAL_WORKFLOW, GROUP_WORKFLOW])
      for await (const { startTime } of this.client.workflow.list({ query: openQuery({ type }) }))
        unusedSince = Math.min(unusedSince, startTime.getTime() - SUBMITTING_MS);
    const referred = await this.tasksOfResults();
    for (const sha256 of await tasksUnusedSince(store, unusedSince)) {
      if (referred.has(sha256)) continue;
      freed.bytes += await removeTask(store, sha256);
      freed.count++;
    }
    return freed;
  }

  private async tasksOfResults(): Promise<Set<string | undefined>> {
    const { store } = this.host;
    const ids = new Set((await store.list(FILE.result)).map(({ id }) => id));
    for (const id of this.taskOf.keys()) if (!ids.has(id)) this.taskOf.delete(id);
    for (const id of ids)
      if (!this.taskOf.has(id))
        this.taskOf.set(id, (await readResult(store, id).catch(nullIfDamaged))?.task_sha256);
    return new Set(this.taskOf.values());
  }
}
