import { createReadStream } from 'node:fs';
import { mkdir, open, readdir, readFile, rm, stat } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import type { Readable } from 'node:stream';
import { InputError, messageOf } from '../core/errors';
import { listDir, nullIfMissing, writeAtomic } from '../system/files';
import { withLock } from '../system/lock';
import type { Store } from './store';

/** A folder for each id. Hosts can share it over a network file system. */
export class DirectoryStore implements Store {
  constructor(readonly location: string) {}

  async check(): Promise<void> {
    try {
      await mkdir(this.location, { recursive: true });
    } catch (error) {
      throw new InputError(
        `Cannot use the store ${this.location} (${messageOf(error)}). Choose another with --trials-dir.`,
      );
    }
  }

  async put(id: string, file: string, data: string | Uint8Array | Readable): Promise<void> {
    const path = join(this.location, id, file);
    await mkdir(dirname(path), { recursive: true });
    await writeAtomic(path, data);
  }

  get(id: string, file: string): Promise<Buffer | null> {
    return readFile(join(this.location, id, file)).catch(nullIfMissing);
  }

  async has(id: string, file: string): Promise<boolean> {
    return (await stat(join(this.location, id, file)).catch(nullIfMissing)) !== null;
  }

  async update(id: string, file: string, edit: (current: Buffer | null) => string | null): Promise<boolean> {
    await mkdir(join(this.location, id), { recursive: true });
    return withLock(join(this.location, id, `.${file}`), async () => {
      const data = edit(await this.get(id, file));
      if (data !== null) await writeAtomic(join(this.location, id, file), data);
      return data !== null;
    });
  }

  upload(id: string, file: string, path: string): Promise<void> {
    return this.put(id, file, createReadStream(path));
  }

  async download(id: string, file: string): Promise<Readable | null> {
    return (await open(join(this.location, id, file)).catch(nullIfMissing))?.createReadStream() ?? null;
  }

  async list(file: string): Promise<{ id: string; writtenAt: number }[]> {
    const found = [];
    for (const id of listDir(this.location)) {
      const written = await stat(join(this.location, id, file)).catch(nullIfMissing);
      if (written) found.push({ id, writtenAt: written.mtimeMs });
    }
    return found.sort((a, b) => b.writtenAt - a.writtenAt);
  }

  async ids(): Promise<string[]> {
    return ((await readdir(this.location).catch(nullIfMissing)) ?? []).filter(
      (name) => !name.startsWith('.'),
    );
  }

  async files(id: string): Promise<{ file: string; bytes: number; writtenAt: number }[]> {
    const found = [];
    for (const file of (await readdir(join(this.location, id), { recursive: true }).catch(nullIfMissing)) ??
      []) {
      const stats = await stat(join(this.location, id, file)).catch(nullIfMissing);
      if (stats?.isFile() && !file.startsWith('.'))
        found.push({ file, bytes: stats.size, writtenAt: stats.mtimeMs });
    }
    return found;
  }

  remove(id: string, file = ''): Promise<void> {
    return rm(join(this.location, id, file), { recursive: true, force: true });
  }
}
