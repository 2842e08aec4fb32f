/** Which files make up a task, and their digest. */
import { existsSync, type Dirent } from 'node:fs';
import { mkdir, readdir, readlink, stat } from 'node:fs/promises';
import { dirname, isAbsolute, join } from 'node:path';
import { z } from 'zod';
import { digestOf } from '../../core/digest';
import { InputError, messageOf } from '../../core/errors';
import { FileSet } from '../../system/file-set';
import { nullIfMissing, readIntact, writeAtomic } from '../../system/files';
import { FreshWork } from '../../system/shared-work';
import { COMPOSE_FILE } from './environment';

const PARTS = ['task.toml', 'instruction.md', 'environment', 'solution', 'steps', 'tests'];

/** The links that a host follows when it reads a task. Any other is a link in the sandbox too. */
const FOLLOWED =
  /^(task\.toml|steps(\/[^/]+)?|(steps\/[^/]+\/)?(instruction\.md|solution|workdir|(environment|tests)(\/Dockerfile|\/docker-compose\.yaml)?)|.*\/\.(docker|harbor)ignore)$/;

export const isFollowed = (name: string): boolean => FOLLOWED.test(name);

const recordSchema = z.object({ version: z.literal(1), fingerprint: z.string(), sha256: z.string() });

async function assertPinnable(dir: string, name: string, entry: Dirent): Promise<void> {
  if (name.includes('\uFFFD') && !existsSync(join(dir, name)))
    throw new Error(`the name of ${name} is not UTF-8. Rename it`);
  // Following it would get round --allow-compose, and in a copy it would lead nowhere.
  const target = entry.isSymbolicLink() && entry.name === '.env' ? await readlink(join(dir, name)) : '/';
  if (!isAbsolute(target) && join(dirname(name), target).startsWith('..'))
    throw new Error(`${name} is a relative link that leads out of the task. Make it an absolute one`);
}

async function filesOf(dir: string): Promise<FileSet> {
  const names: string[] = [];
  // Only a Compose file can name anything else in the task's folder.
  const isWhole = ['environment', 'tests'].some((part) => existsSync(join(dir, part, COMPOSE_FILE)));
  const walk = async (folder: string): Promise<void> => {
    for (const entry of await readdir(join(dir, folder), { withFileTypes: true })) {
      const name = join(folder, entry.name);
      if (folder === '.' && (isWhole ? name === '.git' : !PARTS.includes(name))) continue;
      await assertPinnable(dir, name, entry);
      const kind =
        entry.isSymbolicLink() && isFollowed(name) ? await stat(join(dir, name)).catch(nullIfMissing) : entry;
      if (kind?.isFile() || kind?.isDirectory() || kind?.isSymbolicLink()) names.push(name);
      if (kind?.isDirectory()) await walk(name);
    }
  };
  await walk('.');
  return new FileSet(dir, names.sort(), isFollowed);
}

export interface Content {
  files: FileSet;
  fingerprint: string;
  sha256: string;
}

const unreadable = (dir: string, why: string): InputError =>
  new InputError(`Cannot read the task ${dir}: ${why}.`);

/** Throws an InputError if the task has been edited since it had this fingerprint. */
export async function assertUnchanged({
  files: { dir },
  fingerprint,
}: Omit<Content, 'sha256'>): Promise<void> {
  const now = await filesOf(dir)
    .then((files) => files.fingerprint())
    .catch(() => '');
  if (now !== fingerprint) throw unreadable(dir, 'its files keep changing');
}

/** Throws an InputError if the files cannot be read. They are not hashed again if they are as `known`. */
export async function contentOf(dir: string, known?: Omit<Content, 'files'> | null): Promise<Content> {
  const fail = (error: unknown): never => {
    throw unreadable(dir, messageOf(error));
  };
  const files = await filesOf(dir).catch(fail);
  const fingerprint = await files.fingerprint().catch(fail);
  if (known?.fingerprint === fingerprint) return { files, fingerprint, sha256: known.sha256 };
  const sha256 = await files.hash().catch(fail);
  await assertUnchanged({ files, fingerprint });
  return { files, fingerprint, sha256 };
}

/** Keeps the digest of each task folder as it last was, so that an unchanged one is not read again. */
export class TaskContents {
  private readonly looks = new FreshWork<Content>();
  private readonly records: string;

  constructor(dataDir: string) {
    this.records = join(dataDir, 'task-digests');
  }

  /** Throws an InputError if the files cannot be read. */
  of(dir: string): Promise<Content> {
    return this.looks.join(dir, async () => {
      const record = join(this.records, digestOf(dir));
      const known = readIntact(record, recordSchema);
      const { files, ...found } = await contentOf(dir, known);
      if (found.fingerprint !== known?.fingerprint) {
        await mkdir(this.records, { recursive: true });
        await writeAtomic(record, JSON.stringify({ version: 1, ...found }));
      }
      return { files, ...found };
    });
  }
}
