/** The tree of forks that a trial belongs to. */
import type { TrialRow } from '../core/rows';
import { groupBy } from '../core/scoreboard';
import { passOver } from '../core/stored';
import { forkOfIn, readRequest } from '../store/requests';
import { readGroup, readResult, type Store } from '../store/store';
import { remembered } from '../system/remembered';
import type { Branch, Family, Relative } from './data';

/** A search can make thousands. The trial's own forks come first, and then its nearest relatives. */
const MAX_FORKS = 300;

type Kin = Pick<Relative, 'id' | 'status' | 'reward'> &
  Partial<Pick<TrialRow, 'fork_of' | 'group' | 'submitted_at'>>;

const unreadable = passOver(() => undefined);
const deleted = (id: string): Kin => ({ id, status: 'deleted', reward: null });

/** An id can be used again once its trial is deleted, and a fork is not older than its parent. */
const isAfter = (fork: Kin, parent: Kin): boolean =>
  !fork.submitted_at || !parent.submitted_at || fork.submitted_at >= parent.submitted_at;

function readingOnce<T>(read: (id: string) => Promise<T>): (id: string) => Promise<T> {
  const known = new Map<string, Promise<T>>();
  return (id) => remembered(known, id, () => read(id));
}

/** It reads each record once, so it is for one page or one request. */
export class Families {
  private readonly kin = readingOnce(async (id): Promise<Kin> => {
    const result = await readResult(this.store, id).catch(unreadable);
    if (result) {
      const { status, reward, fork_of, group, submitted_at } = result;
      return { id, status, reward, fork_of, group, submitted_at };
    }
    const stored = await readRequest(this.store, id).catch(unreadable);
    return stored ? { id, status: 'running', reward: null, fork_of: forkOfIn(stored) } : deleted(id);
  });

  private readonly valueOf = readingOnce(
    async (group) => (await readGroup(this.store, group).catch(unreadable))?.value,
  );

  constructor(
    private readonly store: Store,
    /** Finished trials that name this id as their parent. */
    private readonly forksOf: (id: string) => Kin[],
    /** Whether the page can open a trial. */
    private readonly isShown: (id: string) => boolean = () => true,
  ) {}

  /** Undefined for a trial that is no fork and has none. */
  async of(trial: Kin): Promise<Family | undefined> {
    const line = await this.lineOf(trial);
    const members = new Map(line.map((kin) => [kin.id, kin]));
    let isPartial = false;
    for (const start of line)
      for (const queue = [start]; queue[0]; queue.shift())
        for (const fork of this.forksOf(queue[0].id)) {
          if (members.has(fork.id) || !isAfter(fork, queue[0])) continue;
          isPartial = members.size >= line.length + MAX_FORKS;
          if (isPartial) break;
          members.set(fork.id, fork);
          queue.push(fork);
        }
    if (line.length === 1 && members.size === 1) return undefined;
    const root = line.at(-1) ?? trial;
    const forks = [...members.values()].filter((kin) => kin !== root);
    const byParent = groupBy(forks, ({ fork_of }) => fork_of?.trial ?? '');
    return { root: await this.relative(root, byParent), is_partial: isPartial };
  }

  /** The trial and its ancestors, up to one that is no fork or was deleted. */
  private async lineOf(trial: Kin): Promise<Kin[]> {
    const line = [trial];
    for (let last = trial; last.fork_of; line.push(last)) {
      const parent = await this.kin(last.fork_of.trial);
      const isAnother = !isAfter(last, parent) || line.some(({ id }) => id === parent.id);
      last = isAnother ? deleted(parent.id) : parent;
    }
    return line;
  }

  private async relative({ id, status, reward }: Kin, byParent: Map<string, Kin[]>): Promise<Relative> {
    const own = (byParent.get(id) ?? []).toSorted(
      (a, b) =>
        (a.fork_of?.turn ?? 0) - (b.fork_of?.turn ?? 0) || a.id.localeCompare(b.id, 'en', { numeric: true }),
    );
    // A descendant may have taken the id of a deleted root.
    byParent.delete(id);
    const branches: Branch[] = [];
    for (const alike of groupBy(own, (kin) => `${kin.fork_of?.turn} ${kin.group ?? kin.id}`).values()) {
      const { fork_of, group } = alike[0] ?? {};
      branches.push({
        turn: fork_of?.turn ?? 0,
        group: group ? { id: group, value: await this.valueOf(group) } : undefined,
        forks: await Promise.all(alike.map((kin) => this.relative(kin, byParent))),
      });
    }
    return { id, status, reward, is_shown: status !== 'deleted' && this.isShown(id), branches };
  }
}
