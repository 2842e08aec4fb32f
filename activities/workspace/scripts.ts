/** Runs the functions of this folder's shell scripts in a sandbox. See common.sh. */
import { randomUUID } from 'node:crypto';
import { HOUSEKEEPING_MS } from '../../core/deadlines';
import { clip } from '../../core/errors';
import { housekeep, type Caller } from '../sandbox/housekeeping/housekeep';
import type { Sandbox } from '../sandbox/sandbox';
import { bundledScript, quoteAll, sh } from '../sandbox/shell';

const MAX_ANSWER_BYTES = 64 * 2 ** 20;
/** With less time than this, a command is not worth starting. */
const LEAST_MS = 200;

/** One of the scripts could not do it, in a sandbox that still works. */
export class SnapshotError extends Error {}

export class SnapshotTimeout extends SnapshotError {}

/** For `.catch`. */
export function asUnavailable(error: unknown): { unavailable: string } {
  if (error instanceof SnapshotError) return { unavailable: error.message };
  throw error;
}

/** Removes files that `work` may be writing. That ends it soon, but until then it holds their room, and may make them again. */
export async function removeUnder(
  scripts: Scripts,
  work: () => Promise<unknown> | undefined,
  remove: (briefly: Scripts) => Promise<unknown>,
): Promise<void> {
  const briefly = (): Scripts => scripts.on({ endsAt: Date.now() + HOUSEKEEPING_MS.brief });
  await remove(briefly());
  await Promise.allSettled([work()]);
  await remove(briefly());
}

export interface Terms {
  /** When all commands must have ended. Without it, each has the time that a whole workspace may take. */
  endsAt?: number;
  /** Whether they work on the turns' snapshots, which nothing that a reward depends on may. */
  forCredit?: boolean;
}

/** A script, one of its functions and the arguments. */
export type Call = [script: 'snapshot' | 'patch' | 'rest', name: string, ...args: string[]];

export class Scripts {
  constructor(
    readonly sandbox: Sandbox,
    readonly caller: Caller,
    private readonly terms: Terms = {},
  ) {}

  on(terms: Terms): Scripts {
    return new Scripts(this.sandbox, this.caller, { ...this.terms, ...terms });
  }

  /** Gives the path of the result, or null if it printed "unchanged". */
  async run(label: string, ...[script, name, ...args]: Call): Promise<string | null> {
    const { state } = this.sandbox.paths;
    // Credit's files are in one folder, so that they can be given up together.
    const [own, folder] = this.terms.forCredit
      ? [`turns ${label}`, `${state}/turns`]
      : [`git ${label}`, state];
    const out = `${folder}/${this.caller.commandId(own)}.result`;
    const output = await this.shell(
      own,
      `git's ${name}`,
      [
        sh`state=${state} out=${out}`,
        bundledScript('workspace/common.sh') + bundledScript(`workspace/${script}.sh`),
        this.terms.forCredit ? 'use_turns' : '',
        `${name} ${quoteAll(args)}`,
      ].join('\n'),
    );
    return output.endsWith('unchanged\n') ? null : out;
  }

  /** Gives the result itself, which is empty if it printed "unchanged". */
  async ask(label: string, ...call: Call): Promise<Buffer> {
    const out = await this.run(label, ...call);
    const bytes = out === null ? Buffer.alloc(0) : await this.sandbox.readFile(out, MAX_ANSWER_BYTES + 1);
    if (bytes === null) throw new SnapshotError(`git's ${call[1]} left no result`);
    if (bytes.length > MAX_ANSWER_BYTES) throw new SnapshotError('too many files have changed to list');
    return bytes;
  }

  /** Gives the output of a `script` that must succeed. */
  async shell(label: string, what: string, script: string): Promise<string> {
    const limitMs = Math.min(HOUSEKEEPING_MS.bulk, (this.terms.endsAt ?? Infinity) - Date.now());
    if (limitMs < LEAST_MS) throw new SnapshotTimeout(`the trial had no time to spare for ${what}`);
    const { returncode, timedOut, output } = await housekeep(this.sandbox, this.caller, label, script, {
      limitMs,
    });
    if (timedOut) throw new SnapshotTimeout(`${what} timed out`);
    if (returncode !== 0)
      throw new SnapshotError(clip(output.trim(), 500) || `${what} exited with ${returncode}`);
    return output;
  }

  newPath(): string {
    return `${this.sandbox.paths.state}/${randomUUID()}`;
  }

  /** Gives the path of a new file with these bytes. */
  async send(bytes: Buffer): Promise<string> {
    const path = this.newPath();
    await this.sandbox.writeFile(path, bytes);
    return path;
  }

  /** The `uid:gid` of files that `user` makes, or nothing if that is trialflow's own user. The image may be what names it. */
  async ownerFor(user: string | undefined): Promise<string> {
    const { sandbox, caller } = this;
    if (user === sandbox.admin) return '';
    return (await housekeep(sandbox, caller, 'owner', 'echo "$UID:$(id -g)"', { user })).output.trim();
  }
}
