/**
 * Finds what has changed anywhere in a sandbox by comparing lists of its files, and moves that in and out as tar archives.
 * Only bash and GNU's tools inside take part, so the archives are the same on every back end. See files.sh.
 */
import { createHash, randomBytes, randomUUID } from 'node:crypto';
import { writeSync } from 'node:fs';
import { open } from 'node:fs/promises';
import { posix } from 'node:path';
import type { Layer } from '../../core/checkpoints';
import { clip, messageOf } from '../../core/errors';
import { withSystemPath } from '../sandbox/housekeeping/housekeep';
import { bundledScript, quoteAll, sh } from '../sandbox/shell';
import type { Carry } from '../state/spool';
import { listOf } from '../workspace/paths';
import { SnapshotError, SnapshotTimeout, type Scripts } from '../workspace/scripts';
import { Transfer, type Shelf } from '../workspace/transfer';
import { partlyNamed, recordsIn, type FileRecord } from './changes';
import { Processes } from './processes';

const MAX_CHANGES_BYTES = 64 * 2 ** 20;

export type Listing = NonNullable<Carry['listing']>;

export interface Survey {
  listing: Listing;
  /** Of the files that differ: as they were, and as they are. */
  records: FileRecord[];
  processes: Processes;
}

export class TooLargeError extends SnapshotError {}

export class SandboxFiles {
  private readonly root: string;
  private readonly lists: string;

  constructor(private readonly scripts: Scripts) {
    const { state } = scripts.sandbox.paths;
    [this.root, this.lists] = [posix.dirname(state), `${state}/lists`];
  }

  /** What differs from an earlier listing, or was written since the sandbox's `start`. It takes in `stateFolders` of trialflow's own. */
  async survey(since: Listing | 'start' | 'now', stateFolders: string[] = []): Promise<Survey> {
    const old = typeof since === 'string' ? { name: '', sum: '' } : since;
    const [name, state] = [randomUUID(), posix.basename(this.scripts.sandbox.paths.state)];
    const output = await this.call('listing the files', [
      ...['list', name, old.name, old.sum, since === 'start' ? since : ''],
      ...stateFolders.map((folder) => `./${state}/${folder}`),
    ]);
    const sum = /^sum (\d+ \d+)$/m.exec(output)?.[1];
    if (sum === undefined) throw new SnapshotError('listing the files gave no result');
    const records = /^changed$/m.test(output) ? recordsIn(await this.answer(name)) : [];
    return { listing: { name, sum }, records, processes: new Processes(output) };
  }

  async withOtherNames(written: FileRecord[], { name }: Listing): Promise<FileRecord[]> {
    const inodes = partlyNamed(written);
    if (inodes.length === 0) return written;
    const patterns = inodes.map((inode) => ` ${inode} \n`).join('');
    await this.scripts.sandbox.writeFile(`${this.lists}/inodes`, Buffer.from(patterns));
    await this.call('finding hard links', ['other_names', name]);
    return [...written, ...recordsIn(await this.answer(name))];
  }

  /** Each of the `folders` with a slash, and the paths directly in them. */
  async namesIn(folders: string[], { name }: Listing): Promise<Buffer> {
    await this.scripts.sandbox.writeFile(`${this.lists}/folders`, listOf(folders));
    await this.call('listing folders', ['names', name]);
    return this.answer(name);
  }

  /** Runs one of the script's functions on these paths. It runs once in a sandbox. */
  async onPaths(name: 'remove' | 'hold' | 'put_back', paths: string[]): Promise<void> {
    const list = await this.scripts.send(listOf(paths));
    await this.scripts.shell(`checkpoint ${name}`, 'restoring files', this.source([name, list]));
  }

  /** Writes an archive of `paths` to the host's file `to`. It is streamed, since in the sandbox it would count as the policy's storage. */
  async pack(
    paths: string[],
    to: string,
    { maxBytes, endsAt }: { maxBytes: number; endsAt: number },
  ): Promise<{ sha256: string; bytes: number }> {
    const { sandbox, caller } = this.scripts;
    await sandbox.writeFile(`${this.lists}/paths`, listOf(paths));
    const [ending, hash] = [randomBytes(16).toString('hex'), createHash('sha256')];
    const signal = AbortSignal.any([
      caller.signal,
      AbortSignal.timeout(Math.ceil(Math.max(endsAt - Date.now(), 0))),
    ]);
    const script = withSystemPath(sandbox, this.source(['pack', ending]));
    const channel = await sandbox.attach(sh`exec "$BASH" -p -c ${script}`, sandbox.admin);
    const file = await open(to, 'w', 0o600);
    let [held, bytes] = [Buffer.alloc(0), 0];
    try {
      const status = await new Promise<string>((resolve, reject) => {
        const cut = (): void => reject(new SnapshotError('the archive of the files was cut short'));
        const stop = (): void => reject(new SnapshotTimeout('packing the files timed out'));
        if (signal.aborted) stop();
        signal.addEventListener('abort', stop);
        channel.stdin.on('error', cut);
        channel.stderr.resume();
        channel.stdout.on('error', cut).on('close', cut);
        // Not every channel can be paused. Writing before the next read keeps a slow disk from filling the memory.
        channel.stdout.on('data', (chunk: Buffer) => {
          const all = Buffer.concat([held, chunk]);
          const body = all.subarray(0, Math.max(all.length - ending.length - 1, 0));
          held = all.subarray(body.length);
          try {
            if ((bytes += body.length) > maxBytes) throw new TooLargeError();
            hash.update(body);
            if (writeSync(file.fd, body) < body.length) throw new SnapshotError("the host's disk is full");
          } catch (error) {
            return reject(error instanceof SnapshotError ? error : new SnapshotError(messageOf(error)));
          }
          if (held.toString('latin1', 0, ending.length) === ending && held.length > ending.length)
            resolve(held.toString('latin1', ending.length));
        });
      }).finally(() => channel.stdout.removeAllListeners('data'));
      if (status !== '0') {
        const said = await sandbox.readFile(`${this.lists}/errors`, 2000);
        throw new SnapshotError(`cannot pack the files: ${clip(String(said).trim(), 300)}`);
      }
      await file.datasync();
      return { sha256: hash.digest('hex'), bytes };
    } finally {
      channel.close();
      await file.close();
    }
  }

  /** The layer is the policy's, so only the sandbox opens it. It is applied once for each `label`. */
  async apply(label: string, shelf: Shelf, { removed, archive }: Layer): Promise<void> {
    if (!removed && !archive) return;
    const transfer = new Transfer(this.scripts, shelf);
    const files = [removed ? await transfer.load(removed) : '', archive ? await transfer.load(archive) : ''];
    await this.scripts.shell(label, 'unpacking a checkpoint', this.source(['unpack', ...files]));
  }

  /** Frees the room that the lists take, for good. */
  async giveUp(): Promise<void> {
    await this.call('removing the lists', ['give_up']);
  }

  private async answer(listing: string): Promise<Buffer> {
    const bytes = await this.scripts.sandbox.readFile(
      `${this.lists}/${listing}.changes`,
      MAX_CHANGES_BYTES + 1,
    );
    if (!bytes) throw new SnapshotError('the list of changed files has vanished');
    if (bytes.length > MAX_CHANGES_BYTES) throw new SnapshotError('too many files have changed to list');
    return bytes;
  }

  /** An earlier attempt's outcome would be of no use: its files have been cleared away. */
  private call(what: string, call: string[]): Promise<string> {
    return this.scripts.shell(randomUUID(), what, this.source(call));
  }

  private source(call: string[]): string {
    const settings = sh`root=${this.root} lists=${this.lists}`;
    return `${settings}\n${bundledScript('checkpoint/files.sh')}${quoteAll(call)}`;
  }
}
