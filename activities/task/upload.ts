/** Takes a task that somebody else has packed. Unlike our own archives, it is not trusted. */
import { createHash } from 'node:crypto';
import { createWriteStream } from 'node:fs';
import { chmod, copyFile, mkdir, readdir, realpath, symlink } from 'node:fs/promises';
import { join, posix, relative } from 'node:path';
import { Transform, type Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { extract, type Header } from 'tar-stream';
import { clip, codeOf, InputError, messageOf } from '../../core/errors';
import { isFollowed } from './content';
import { isTaskDir } from './find';

export const UPLOAD_LIMITS = { mib: 512, files: 20_000 };

export class TooLargeError extends InputError {}

/** Those that the archive causes. Any other is the disk's. */
const BAD_NAMES: unknown[] = [
  'EEXIST',
  'ENOTDIR',
  'EISDIR',
  'ENAMETOOLONG',
  'ERR_INVALID_ARG_VALUE',
  undefined,
];

const refuse = (name: string, why: string): never => {
  throw new InputError(`Invalid task archive: ${JSON.stringify(clip(name, 200))} ${why}.`);
};

function inside(name: string): string {
  if (posix.isAbsolute(name) || name.split('/').includes('..')) refuse(name, 'leads out of the task');
  return posix.normalize(name).replace(/\/$/, '');
}

type Content = ReturnType<typeof extract> extends AsyncIterable<infer Entry> ? Entry : never;

class Unpacker {
  private readonly folders = new Set(['.']);
  private readonly sizes = new Map<string, number>();
  /** They are made last, so that nothing is written through one. */
  private readonly links = new Map<string, string>();
  private bytes = 0;

  constructor(private readonly dir: string) {}

  async take({ name: given, type, mode, size, linkname }: Header, content: Content): Promise<void> {
    const name = inside(given);
    await this.makeFolder(type === 'directory' ? name : posix.dirname(name));
    const path = join(this.dir, name);
    const original = type === 'link' ? inside(linkname || '') : name;
    if (type === 'symlink') this.links.set(name, linkname || '');
    else if (type === 'file') this.sizes.set(name, size);
    else if (type === 'link')
      this.sizes.set(
        name,
        this.sizes.get(original) ?? refuse(name, 'is a hard link to no file of the archive'),
      );
    else if (type !== 'directory') refuse(name, 'is not a file, a folder or a link');
    this.count(this.sizes.get(name) ?? 0);

    if (type === 'file') await pipeline(content, createWriteStream(path));
    else content.resume();
    if (type === 'link') await copyFile(join(this.dir, original), path);
    if (type !== 'symlink') await chmod(path, (mode & 0o777) | (type === 'directory' ? 0o700 : 0o400));
  }

  /** Gives the task's folder: the archive's top, or the one folder in it. */
  async finish(): Promise<string> {
    for (const [name, target] of this.links) {
      if (this.folders.has(name)) refuse(name, 'is both a link and a folder');
      await symlink(target, join(this.dir, name));
    }
    // macOS packs a file of attributes beside each entry.
    const [only, ...others] = (await readdir(this.dir)).filter((name) => !name.startsWith('._'));
    const top = only !== undefined && others.length === 0 && this.folders.has(only) ? only : '.';
    const root = await realpath(join(this.dir, top));
    for (const name of this.links.keys()) {
      if (isFollowed(posix.relative(top, name))) refuse(name, 'must be a file or a folder, not a link');
      const target = await realpath(join(this.dir, name)).catch(() => '/');
      if (relative(root, target).split('/')[0] === '..') refuse(name, 'is a link to nothing inside the task');
    }
    if (!isTaskDir(root))
      throw new InputError("Invalid task archive: it has no task.toml. Pack one task's folder.");
    return root;
  }

  private async makeFolder(name: string): Promise<void> {
    if (this.folders.has(name)) return;
    if (name.length > 4096) refuse(name, 'is too long a name');
    await this.makeFolder(posix.dirname(name));
    this.folders.add(name);
    this.count(0);
    await mkdir(join(this.dir, name));
    await chmod(join(this.dir, name), 0o755);
  }

  private count(bytes: number): void {
    const { mib, files } = UPLOAD_LIMITS;
    if ((this.bytes += bytes) > mib * 2 ** 20) throw new TooLargeError(`A task may hold ${mib} MiB.`);
    if (this.folders.size - 1 + this.sizes.size + this.links.size > files)
      throw new TooLargeError(`A task may hold ${files} files and folders.`);
  }
}

/** Unpacks into the empty folder `dir`. Gives the task's folder, and the digest of the archive's own bytes. */
export async function unpackUpload(source: Readable, dir: string): Promise<{ root: string; sha256: string }> {
  const [unpacker, entries, hash] = [new Unpacker(dir), extract(), createHash('sha256')];
  // Headers and padding come on top of the files.
  let room = 2 * UPLOAD_LIMITS.mib * 2 ** 20;
  const meter = new Transform({
    transform(chunk: Buffer, _encoding, done): void {
      hash.update(chunk);
      done((room -= chunk.length) < 0 ? new TooLargeError('The archive is too large.') : null, chunk);
    },
  });
  // Not `pipeline`, which would destroy the request before its refusal is sent.
  for (const stream of [source, meter]) stream.on('error', (error) => entries.destroy(error));
  source.pipe(meter).pipe(entries);
  try {
    for await (const entry of entries) await unpacker.take(entry.header, entry);
    return { root: await unpacker.finish(), sha256: hash.digest('hex') };
  } catch (error) {
    if (error instanceof InputError || !BAD_NAMES.includes(codeOf(error))) throw error;
    throw new InputError(
      `Cannot unpack the task (${messageOf(error).replaceAll(dir, '')}). Send a tar that is not compressed.`,
    );
  } finally {
    source.unpipe(meter);
  }
}
