import { randomUUID } from 'node:crypto';
import { entriesOf, type Entry } from '../../core/trajectory';
import { SandboxBrokenError } from '../sandbox/sandbox';
import { decodePath, fieldsOf, splitAtEmpty } from './paths';
import {
  asUnavailable,
  removeUnder,
  SnapshotError,
  SnapshotTimeout,
  type Scripts,
  type Terms,
} from './scripts';

/** A larger file stays out of snapshots and patches. */
export const MAX_FILE_BYTES = 128 * 2 ** 20;
/** A turn's snapshot that is not done by the first limit may be hanging, and is taken again with more care. */
const TURN_MS = { quick: 3000, most: 30_000 };

/** The mode that git gives a path on the side that lacks it. */
const ABSENT = '000000';

export interface Tree {
  tree: string;
  changed: string[];
}

export type Taken = (Tree & { bytes?: number }) | { unavailable: string };

/** The room that a trial's first snapshot takes in its sandbox, which is never counted as the policy's. */
export function baselineBytes(entries: Entry[]): number {
  const start = entriesOf(entries, 'snapshot')[0]?.data;
  return start && 'tree' in start ? (start.bytes ?? 0) : 0;
}

/** One entry of `git diff-tree`: a path, with its mode and object on the second side. */
interface Difference {
  path: Buffer;
  mode: string;
  object: string;
}

/** Splits an answer into the tree on its first line, and the rest. */
function treeIn(answer: Buffer): [string, Buffer] {
  const tree = answer.toString('latin1', 0, 41);
  if (!/^[\da-f]{40}\n$/.test(tree)) throw new SnapshotError('git gave no tree');
  return [tree.trim(), answer.subarray(tree.length)];
}

/** For `.catch` on what only credit needs. If the sandbox is broken, the next command will find that, as it would without credit. */
const asLostCredit = (error: unknown): { unavailable: string } =>
  error instanceof SandboxBrokenError ? { unavailable: error.detail } : asUnavailable(error);

/** The files that a trial works on, as git trees. See snapshot.sh. */
export class Workspace {
  private quickMs = TURN_MS.quick;
  private taking?: Promise<Taken>;

  constructor(
    readonly scripts: Scripts,
    /** What changed between two trees, by both their hashes. */
    private readonly changes = new Map<string, string[]>(),
  ) {}

  on(terms: Terms): Workspace {
    return new Workspace(this.scripts.on(terms), this.changes);
  }

  /** `bytes` is the room that it takes in the sandbox. */
  baseline(): Promise<Taken> {
    return this.scripts
      .ask('baseline', 'snapshot', 'baseline', this.scripts.sandbox.paths.workdir)
      .then(treeIn)
      .then(([tree, usage]) => ({ tree, changed: [], bytes: 1024 * (parseInt(usage.toString()) || 0) }))
      .catch(asUnavailable);
  }

  /** The workspace after a turn, for credit. It takes at most `spareMs`, and its failure costs nothing else. */
  afterTurn(turn: number | string, previous: string, spareMs: number): Promise<Taken> {
    const endsAt = Date.now() + Math.min(spareMs, TURN_MS.most);
    const take = async (label: string, by: number, maxBytes = ''): Promise<Tree> => {
      const answer = await this.scripts
        .on({ endsAt: by, forCredit: true })
        .ask(label, 'snapshot', 'turn', previous, maxBytes);
      if (answer.length === 0) return { tree: previous, changed: [] };
      const [tree, changed] = treeIn(answer);
      return { tree, changed: fieldsOf(changed).map(decodePath) };
    };
    this.taking = take(`turn-${turn}`, Math.min(endsAt, Date.now() + this.quickMs))
      .catch((error: unknown) => {
        if (!(error instanceof SnapshotError)) throw error;
        // If the next try succeeds, this workspace is just slow.
        if (error instanceof SnapshotTimeout) this.quickMs = TURN_MS.most / 2;
        return take(`turn-${turn} again`, endsAt, String(MAX_FILE_BYTES));
      })
      .catch(asLostCredit);
    return this.taking;
  }

  /** Frees the room that the turns' snapshots take, for good. */
  giveUpTurns(): Promise<void> {
    return removeUnder(
      this.scripts,
      () => this.taking,
      (scripts) => scripts.run(randomUUID(), 'snapshot', 'give_up_turns').catch(asLostCredit),
    );
  }

  /**
   * The workspace now, from the baseline and the files alone. A file over `maxBytes` stays as it was at the start, and is `omitted`.
   * With `orWas`, so does one that was over it then.
   */
  async final(base: string, maxBytes: number, orWas = false): Promise<Tree & { omitted: string[] }> {
    const limit = [String(maxBytes), orWas ? 'yes' : ''];
    const [tree, fields] = treeIn(
      await this.scripts.ask(`final ${limit.join()}`, 'snapshot', 'final', base, ...limit),
    );
    const [changed, omitted] = splitAtEmpty(fieldsOf(fields));
    const paths = changed.map(decodePath);
    this.changes.set(base + tree, paths);
    return { tree, changed: paths, omitted: [...new Set(omitted.map(decodePath))] };
  }

  async changedPaths(from: string, to: string): Promise<string[]> {
    const changed =
      this.changes.get(from + to) ?? (await this.differences(from, to)).map(({ path }) => decodePath(path));
    this.changes.set(from + to, changed);
    return changed;
  }

  async addedPaths(from: string, to: string): Promise<string[]> {
    return (await this.differences(to, from)).flatMap(({ path, mode }) =>
      mode === ABSENT ? decodePath(path) : [],
    );
  }

  /** `tree` with `paths` as they are in `earlier`: put back, or removed if they were absent. */
  async revert(tree: string, earlier: string, paths: string[], label: string): Promise<string> {
    const wanted = new Set(paths);
    const entries = (await this.differences(tree, earlier))
      .filter(({ path }) => wanted.has(decodePath(path)))
      .flatMap(({ path, mode, object }) => [Buffer.from(`${mode} ${object}\t`), path, Buffer.of(0)]);
    const sent = await this.scripts.send(Buffer.concat(entries));
    const [reverted] = treeIn(await this.scripts.ask(label, 'patch', 'amend', tree, sent));
    const casualty = (await this.changedPaths(tree, reverted)).find((path) => !wanted.has(path));
    if (casualty !== undefined)
      throw new SnapshotError(`putting the files back would also remove ${casualty}`);
    return reverted;
  }

  private async differences(from: string, to: string): Promise<Difference[]> {
    if (from === to) return [];
    const fields = fieldsOf(await this.scripts.ask(`diff ${from} ${to}`, 'patch', 'raw_diff', from, to));
    return fields.flatMap((path, index) => {
      if (index % 2 === 0) return [];
      const [, mode = '', , object = ''] = String(fields[index - 1]).split(' ');
      return { path, mode, object };
    });
  }
}
