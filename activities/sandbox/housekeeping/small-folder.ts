/** Most tests and solutions are a few small files. The runner writes those without the 90 ms of CPU that Docker spends on any archive. */
import { lstatSync, readdirSync, readFileSync, statSync } from 'node:fs';
import { join } from 'node:path';
import type { Sandbox } from '../sandbox';
import { quote, sh } from '../shell';
import { insist, type Caller } from './housekeep';

const MAX_ENTRIES = 16;
const MAX_BYTES = 2 ** 20;

interface Entry {
  name: string;
  mode: number;
  /** A folder has none. */
  content?: Buffer;
}

/** Null if the folder is large, or holds anything but files and folders. */
export function readSmallFolder(dir: string): Entry[] | null {
  const entries: Entry[] = [{ name: '.', mode: statSync(dir).mode }];
  let bytes = 0;
  for (const folder of entries) {
    for (const child of folder.content ? [] : readdirSync(join(dir, folder.name))) {
      const name = join(folder.name, child);
      const stats = lstatSync(join(dir, name));
      bytes += stats.isFile() ? stats.size : 0;
      if (entries.length > MAX_ENTRIES || bytes > MAX_BYTES) return null;
      if (stats.isFile()) entries.push({ name, mode: stats.mode, content: readFileSync(join(dir, name)) });
      else if (stats.isDirectory()) entries.push({ name, mode: stats.mode });
      else return null;
    }
  }
  return entries;
}

/** Writes them into the new folder `to`. Returns the commands that give them their modes. */
export async function writeSmallFolder(
  sandbox: Sandbox,
  caller: Caller,
  entries: Entry[],
  to: string,
): Promise<string[]> {
  const paths = (some: Entry[]): string => some.map(({ name }) => quote(join(to, name))).join(' ');
  await insist(
    sandbox,
    caller,
    `make ${to}`,
    `mkdir -p -- ${paths(entries.filter(({ content }) => !content))}`,
  );
  for (const { name, content } of entries) if (content) await sandbox.writeFile(join(to, name), content);
  return [...new Set(entries.map(({ mode }) => mode))].map(
    (mode) =>
      `${sh`chmod -- ${(mode & 0o7777).toString(8)}`} ${paths(entries.filter((entry) => entry.mode === mode))}`,
  );
}
