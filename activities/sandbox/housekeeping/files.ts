/** Moves a file in or out for an external agent, a piece at a time. Paths are resolved in the sandbox, with a user's rights. */
import { createHash, randomUUID } from 'node:crypto';
import { posix } from 'node:path';
import pLimit from 'p-limit';
import { HOUSEKEEPING_MS } from '../../../core/deadlines';
import { clip, messageOf } from '../../../core/errors';
import { MAX_FILE_MIB, SandboxError, type FileRef } from '../../../core/orders';
import { hasOwnRoot } from '../container';
import { SandboxBrokenError, type Sandbox } from '../sandbox';
import { sh } from '../shell';
import { housekeep, type Caller } from './housekeep';

const PIECE_BYTES = 4 * 2 ** 20;

/** By the scripts' exit codes. */
const PROBLEMS: Record<number, [SandboxError['code'], string]> = {
  12: ['no_such_file', 'there is no such file'],
  13: ['permission_denied', 'permission is denied'],
  21: ['not_a_file', 'it is a directory, or another thing that is no regular file'],
  22: ['permission_denied', 'it is outside the sandbox'],
};

function assertFits(bytes: number): void {
  if (bytes > MAX_FILE_MIB * 2 ** 20)
    throw new SandboxError('too_large', `A file may have ${MAX_FILE_MIB} MiB.`);
}

async function* inPieces(source: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
  let [chunks, size]: [Buffer[], number] = [[], 0];
  try {
    for await (const chunk of source) {
      chunks.push(chunk);
      if ((size += chunk.length) < PIECE_BYTES) continue;
      yield Buffer.concat(chunks);
      [chunks, size] = [[], 0];
    }
  } catch (error) {
    throw new SandboxError('invalid', `The file did not arrive whole: ${messageOf(error)}`);
  }
  yield Buffer.concat(chunks);
}

export class Files {
  /** Two writes at once could mix their bytes in one file. */
  private readonly oneAtATime = pLimit(1);

  constructor(
    private readonly sandbox: Sandbox,
    private readonly caller: Caller,
  ) {}

  /** The file is not touched until all of it has arrived. Its folder is made if need be. */
  async write(file: FileRef, source: AsyncIterable<Buffer>): Promise<{ bytes: number; sha256: string }> {
    const { sandbox, caller } = this;
    const [stem, hash] = [`${sandbox.paths.state}/${randomUUID()}`, createHash('sha256')];
    let [count, bytes] = [0, 0];
    try {
      for await (const piece of inPieces(source)) {
        assertFits((bytes += piece.length));
        hash.update(piece);
        await sandbox.writeFile(`${stem}.${count++}`, piece, file);
      }
      const script = sh`[[ ! -e $path || -f $path ]] || exit 21
        mkdir -p -- "$folder" && for ((at = 0; at < count; at++)); do
          cat -- ${stem}.$at && rm -f -- ${stem}.$at || exit
        done >"$path"`;
      await this.oneAtATime(() => this.ask('write', file, `count=${count}; ${script}`));
    } catch (error) {
      if (error instanceof SandboxError)
        await housekeep(sandbox, caller, randomUUID(), sh`rm -f -- ${stem}.*`);
      throw error;
    }
    return { bytes, sha256: hash.digest('hex') };
  }

  /** Gives a function that reads the next piece, and null after the last. */
  async open(file: FileRef): Promise<() => Promise<Buffer | null>> {
    const script = `[[ -e $path ]] || { [[ -d $folder && ! -x $folder ]] && exit 13 || exit 12; }
      [[ -f $path ]] || exit 21; [[ -r $path ]] || exit 13; wc -c <"$path"`;
    assertFits(Number(await this.ask('read', file, script)));
    let [piece, isOver] = [0, false];
    return async () => {
      if (isOver) return null;
      assertFits(piece * PIECE_BYTES);
      const bytes = await this.sandbox
        .readFile(this.resolved(file), PIECE_BYTES, { user: file.user, piece: piece++ })
        .catch((error: unknown) => {
          if (!(error instanceof SandboxBrokenError && error.usable)) throw error;
        });
      if (!bytes) throw new SandboxError('invalid', `${file.path} changed while it was read.`);
      isOver = bytes.length < PIECE_BYTES;
      return bytes;
    };
  }

  private resolved({ path }: FileRef): string {
    return posix.resolve(this.sandbox.paths.workdir, path);
  }

  private async ask(verb: string, file: FileRef, script: string): Promise<string> {
    const { sandbox, caller } = this;
    const path = this.resolved(file);
    const confined = hasOwnRoot(sandbox)
      ? ''
      : sh`real=$path; until [[ -e $real || -L $real ]]; do real=$(dirname -- "$real"); done
          [[ $(readlink -f -- "$real")/ == ${posix.dirname(sandbox.paths.state)}/* ]] || exit 22`;
    const whole = [sh`export LC_ALL=C; path=${path} folder=${posix.dirname(path)}`, confined, script].join(
      '\n',
    );
    const options = { user: file.user, limitMs: HOUSEKEEPING_MS.bulk };
    const { returncode, output } = await housekeep(sandbox, caller, randomUUID(), whole, options);
    if (returncode === 0) return output;
    const [code, why] = PROBLEMS[
      /Permission denied|Read-only file system/.test(output) ? 13 : returncode
    ] ?? ['invalid', clip(output.trim(), 300) || 'it took too long'];
    throw new SandboxError(code, `Cannot ${verb} ${file.path}: ${why}.`);
  }
}
