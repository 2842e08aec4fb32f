import { createHash } from 'node:crypto';
import { createReadStream, createWriteStream, mkdirSync, type Stats } from 'node:fs';
import { chmod, lstat, mkdir, readlink, stat, symlink, utimes } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import type { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { extract, pack } from 'tar-stream';
import { digestOf } from '../core/digest';

const STATS_AT_ONCE = 256;

/** A folder that its owner cannot write could be neither filled nor removed. */
const modeOf = (stats: Stats): number => (stats.isDirectory() ? stats.mode | 0o700 : stats.mode);

/** Some of the files, folders and links in `dir`. A folder comes before what it holds. */
export class FileSet {
  constructor(
    readonly dir: string,
    readonly names: string[],
    /** Whether a link of this name stands for what it leads to. */
    private readonly isFollowed: (name: string) => boolean = () => false,
  ) {}

  /** Changes whenever the content may have. Much cheaper than `hash`. */
  async fingerprint(): Promise<string> {
    const all: Stats[] = [];
    for (let at = 0; at < this.names.length; at += STATS_AT_ONCE)
      all.push(
        ...(await Promise.all(this.names.slice(at, at + STATS_AT_ONCE).map((name) => this.stats(name)))),
      );
    return digestOf([
      this.dir,
      this.names,
      all.map(({ ino, size, mode, ctimeMs }) => [ino, size, mode, ctimeMs]),
    ]);
  }

  /** A hash of names, modes and content. */
  async hash(): Promise<string> {
    const hash = createHash('sha256');
    for await (const { name, path, stats, link } of this.entries()) {
      hash.update(JSON.stringify([name, modeOf(stats), stats.isFile() ? stats.size : 0, link]));
      if (stats.isFile()) for await (const chunk of createReadStream(path)) hash.update(chunk as Buffer);
    }
    return hash.digest('hex');
  }

  /** Writes them to a tar file, with their modes and times. */
  async pack(file: string): Promise<void> {
    const archive = pack();
    const fill = async (): Promise<void> => {
      for await (const { name, path, stats, link } of this.entries()) {
        const header = { name, mode: modeOf(stats), mtime: stats.mtime };
        if (stats.isFile())
          await pipeline(createReadStream(path), archive.entry({ ...header, size: stats.size }));
        else archive.entry({ ...header, type: link === '' ? 'directory' : 'symlink', linkname: link });
      }
      archive.finalize();
    };
    await Promise.all([
      pipeline(archive, createWriteStream(file)),
      fill().catch((error: unknown) => archive.destroy(error as Error)),
    ]);
  }

  /** The reverse of `pack`, into a new folder. Nothing is written through a link, or outside it. */
  static async unpack(source: Readable, dir: string): Promise<FileSet> {
    const [entries, names, folders] = [extract(), [] as string[], new Set(['.'])];
    source.on('error', (error) => entries.destroy(error)).pipe(entries);
    try {
      // No await here: an entry that comes before the loop has begun is never seen.
      mkdirSync(dir);
      for await (const entry of entries) {
        const { name, type, mode, mtime, linkname } = entry.header;
        const path = join(dir, name);
        if (!folders.has(dirname(name))) throw new Error(`${name} is in no folder of the archive`);
        if (type === 'file') await pipeline(entry, createWriteStream(path, { flags: 'wx' }));
        else await (type === 'symlink' ? symlink(linkname, path) : mkdir(path)).finally(() => entry.resume());
        if (type !== 'symlink') await Promise.all([chmod(path, mode), utimes(path, mtime, mtime)]);
        if (type === 'directory') folders.add(name);
        names.push(name);
      }
    } finally {
      source.destroy();
    }
    return new FileSet(dir, names);
  }

  private stats(name: string): Promise<Stats> {
    return (this.isFollowed(name) ? stat : lstat)(join(this.dir, name));
  }

  private async *entries(): AsyncGenerator<{ name: string; path: string; stats: Stats; link: string }> {
    for (const name of this.names) {
      const [path, stats] = [join(this.dir, name), await this.stats(name)];
      yield { name, path, stats, link: stats.isSymbolicLink() ? await readlink(path) : '' };
    }
  }
}
