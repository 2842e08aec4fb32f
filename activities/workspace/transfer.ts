/** Moves a file between a sandbox and the store, holding one piece of it in memory at a time. */
import { createHash, randomUUID } from 'node:crypto';
import { appendFile, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { sha256 } from '../../core/digest';
import { TrialError } from '../../core/errors';
import type { Store } from '../../store/store';
import type { StoredFile } from '../../store/work';
import { sh } from '../sandbox/shell';
import { SnapshotError, type Scripts } from './scripts';

const PIECE_MIB = 16;
const PIECE_BYTES = PIECE_MIB * 2 ** 20;

/** One trial's folder in the store. */
export interface Shelf {
  store: Store;
  trialId: string;
}

export class Transfer {
  constructor(
    private readonly scripts: Scripts,
    private readonly shelf: Shelf,
  ) {}

  async put(file: string, bytes: Buffer): Promise<StoredFile> {
    this.scripts.caller.assertCurrent();
    await this.shelf.store.put(this.shelf.trialId, file, bytes);
    return { file, sha256: sha256(bytes) };
  }

  /** Stores the sandbox's file `path`. Gives nothing, and stores nothing, if it is empty. */
  async save(file: string, path: string, maxMib: number): Promise<StoredFile | undefined> {
    let piece = await this.read(path);
    if (piece.length < PIECE_BYTES) return piece.length === 0 ? undefined : this.put(file, piece);

    const [spool, staged] = [join(tmpdir(), `trialflow-${randomUUID()}`), this.scripts.newPath()];
    const hash = createHash('sha256');
    try {
      for (let mib = PIECE_MIB; piece.length > 0; mib += PIECE_MIB) {
        if (mib - PIECE_MIB >= maxMib) throw new SnapshotError(`${file} is larger than ${maxMib} MiB`);
        hash.update(piece);
        await appendFile(spool, piece, { mode: 0o600 });
        await this.shell(sh`dd if=${path} of=${staged} bs=1048576 skip=${mib} count=${PIECE_MIB}`);
        piece = await this.read(staged);
      }
      this.scripts.caller.assertCurrent();
      await this.shelf.store.upload(this.shelf.trialId, file, spool);
      return { file, sha256: hash.digest('hex') };
    } finally {
      await rm(spool, { force: true });
    }
  }

  /** Gives the path of a copy in the sandbox. A file that the store has lost or changed is our failure, never the policy's. */
  async load({ file, sha256: stored }: StoredFile): Promise<string> {
    const stream = await this.shelf.store.download(this.shelf.trialId, file);
    if (!stream) throw new TrialError('sandbox', `${file} is missing from the store.`);
    const hash = createHash('sha256');
    let [chunks, size]: [Buffer[], number] = [[], 0];
    let path: string | undefined;
    const flush = async (): Promise<string> => {
      const piece = await this.scripts.send(Buffer.concat(chunks));
      [chunks, size] = [[], 0];
      if (path !== undefined) await this.shell(sh`cat ${piece} >>${path} && rm ${piece}`);
      return (path ??= piece);
    };
    for await (const chunk of stream as AsyncIterable<Buffer>) {
      if (size >= PIECE_BYTES) await flush();
      hash.update(chunk);
      chunks.push(chunk);
      size += chunk.length;
    }
    if (stored !== undefined && hash.digest('hex') !== stored)
      throw new TrialError('sandbox', `${file} has changed in the store.`);
    return flush();
  }

  private async read(path: string): Promise<Buffer> {
    const piece = await this.scripts.sandbox.readFile(path, PIECE_BYTES);
    if (!piece) throw new SnapshotError('an exported file has vanished');
    return piece;
  }

  /** Each attempt has files of its own, so it must not get an earlier one's outcome. */
  private shell(script: string): Promise<string> {
    return this.scripts.shell(randomUUID(), 'copying a file', script);
  }
}
