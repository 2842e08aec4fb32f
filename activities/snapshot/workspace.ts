import { randomUUID } from 'node:crypto';
import { clip } from '../../core/errors';
import { housekeep } from '../housekeeping';
import type { Sandbox } from '../sandbox/sandbox';
import { bundledScript, quote, sh } from '../sandbox/shell';
import type { StepContext } from '../steps';
import { decodePath, fieldsOf } from './paths';

const MAX_PATCH_BYTES = 64 * 2 ** 20;

/** Git could not do it. This costs the trial its patch or its credit, never its reward. */
export class SnapshotError extends Error {}

export class SnapshotTimeout extends SnapshotError {}

export type Taken = { tree: string; changed: string[] } | { unavailable: string };

/** For `.catch`. */
export function asUnavailable(error: unknown): { unavailable: string } {
  if (error instanceof SnapshotError) return { unavailable: error.message };
  throw error;
}

/** One entry of `git diff-tree`: a path, with its mode and object on the second side. */
interface Difference {
  path: Buffer;
  mode: string;
  object: string;
}

/** The files that a trial works on, as git trees. See snapshot.sh. */
export class Workspace {
  /** What changed between two trees, by both their hashes. */
  private readonly changes = new Map<string, string[]>();

  constructor(
    private readonly sandbox: Sandbox,
    private readonly context: StepContext,
  ) {}

  baseline(): Promise<Taken> {
    return this.call('baseline', 'baseline', this.sandbox.paths.workdir).then(
      (out) => ({ tree: out.toString().trim(), changed: [] }),
      asUnavailable,
    );
  }

  /** `thorough` reads every file rather than trusting sizes and times. */
  async snapshot(
    label: string,
    previousTree: string,
    mode: 'quick' | 'thorough' = 'quick',
  ): Promise<{ tree: string; changed: string[] }> {
    const out = await this.call(label, 'snapshot', previousTree, mode);
    const end = out.indexOf('\n');
    if (end < 0) return { tree: previousTree, changed: [] };
    const [tree, changed] = [out.toString('utf8', 0, end), fieldsOf(out.subarray(end + 1)).map(decodePath)];
    if (mode === 'thorough') this.changes.set(previousTree + tree, changed);
    return { tree, changed };
  }

  async changedPaths(from: string, to: string): Promise<string[]> {
    const changed =
      this.changes.get(from + to) ?? (await this.differences(from, to)).map(({ path }) => decodePath(path));
    this.changes.set(from + to, changed);
    return changed;
  }

  /** A binary patch, as bytes. */
  patch(from: string, to: string): Promise<Buffer> {
    return from === to
      ? Promise.resolve(Buffer.alloc(0))
      : this.call(`patch ${from} ${to}`, 'patch', from, to);
  }

  /** `tree` with `paths` as they are in `earlier`: put back, or removed if they were absent. */
  async revert(tree: string, earlier: string, paths: string[], label: string): Promise<string> {
    const wanted = new Set(paths);
    const entries = (await this.differences(tree, earlier))
      .filter(({ path }) => wanted.has(decodePath(path)))
      .flatMap(({ path, mode, object }) => [Buffer.from(`${mode} ${object}\t`), path, Buffer.of(0)]);
    const reverted = (await this.call(label, 'amend', tree, await this.send(Buffer.concat(entries))))
      .toString()
      .trim();
    const casualty = (await this.changedPaths(tree, reverted)).find((path) => !wanted.has(path));
    if (casualty !== undefined)
      throw new SnapshotError(`putting the files back would also remove ${casualty}`);
    return reverted;
  }

  /** Turns a new sandbox's workspace into `tree`, as the agent's `user` would have. */
  async apply(
    patch: Buffer,
    { base, tree }: { base: string; tree: string },
    user: string | undefined,
  ): Promise<void> {
    const start = await this.baseline();
    if ('unavailable' in start) throw new SnapshotError(start.unavailable);
    if (start.tree !== base)
      throw new SnapshotError("a new sandbox does not start with the files that the agent's did");
    await this.call('apply', 'apply', base, tree, await this.send(patch), await this.ownerFor(user));
  }

  /** The `uid:gid` of files that `user` makes, or nothing if that is trialflow's own user. The image may be what names it. */
  private async ownerFor(user: string | undefined): Promise<string> {
    if (user === this.sandbox.admin) return '';
    const { output } = await housekeep(this.sandbox, this.context, 'owner', 'echo "$UID:$(id -g)"', { user });
    return output.trim();
  }

  private async differences(from: string, to: string): Promise<Difference[]> {
    if (from === to) return [];
    const fields = fieldsOf(await this.call(`diff ${from} ${to}`, 'raw_diff', from, to));
    return fields.flatMap((path, index) => {
      if (index % 2 === 0) return [];
      const [, mode = '', , object = ''] = String(fields[index - 1]).split(' ');
      return { path, mode, object };
    });
  }

  private async send(bytes: Buffer): Promise<string> {
    const path = `${this.sandbox.paths.state}/${randomUUID()}`;
    await this.sandbox.writeFile(path, bytes);
    return path;
  }

  private async call(label: string, name: string, ...args: string[]): Promise<Buffer> {
    const { state } = this.sandbox.paths;
    const out = `${state}/${this.context.lease.commandId(`git ${label}`)}.result`;
    const script =
      sh`state=${state} out=${out} added=` +
      `\n${bundledScript('snapshot/snapshot.sh')}${name} ${args.map(quote).join(' ')}`;
    const { returncode, timedOut, output } = await housekeep(
      this.sandbox,
      this.context,
      `git ${label}`,
      script,
    );
    if (timedOut) throw new SnapshotTimeout(`git's ${name} timed out`);
    if (returncode !== 0)
      throw new SnapshotError(clip(output.trim(), 500) || `git's ${name} exited with ${returncode}`);
    if (output.endsWith('unchanged\n')) return Buffer.alloc(0);
    const bytes = await this.sandbox.readFile(out, MAX_PATCH_BYTES + 1);
    if (bytes === null) throw new SnapshotError(`git's ${name} left no result`);
    if (bytes.length > MAX_PATCH_BYTES)
      throw new SnapshotError(`the ${name} is larger than ${MAX_PATCH_BYTES / 2 ** 20} MiB`);
    return bytes;
  }
}
