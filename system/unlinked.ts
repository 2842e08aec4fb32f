import { lstatSync, readlinkSync, statfsSync, statSync } from 'node:fs';
import { readdir } from 'node:fs/promises';
import { setImmediate as breathe } from 'node:timers/promises';

const OPEN_FOR_WRITING = 0o200;
/** tmpfs and hugetlbfs, whose files count as memory. */
const IN_MEMORY = [0x01021994, 0x958458f6];
const FILES_AT_ONCE = 500;

/** The disk space of files that have no name any more, and that the processes in the folder `proc` are writing. No walk finds those. */
export async function unlinkedBytes(proc: string): Promise<number> {
  const list = (dir: string): Promise<string[]> => readdir(dir).catch(() => []);
  const sizes = new Map<string, number>();
  for (const pid of (await list(proc)).filter((name) => /^\d+$/.test(name))) {
    for (const [index, fd] of (await list(`${proc}/${pid}/fd`)).entries()) {
      if (index % FILES_AT_ONCE === FILES_AT_ONCE - 1) await breathe();
      const link = `${proc}/${pid}/fd/${fd}`;
      try {
        if (!readlinkSync(link).endsWith(' (deleted)') || !(lstatSync(link).mode & OPEN_FOR_WRITING))
          continue;
        const { nlink, dev, ino, blocks } = statSync(link, { bigint: true });
        if (nlink === 0n && !IN_MEMORY.includes(statfsSync(link).type))
          sizes.set(`${dev}:${ino}`, 512 * Number(blocks));
      } catch {
        // It was closed meanwhile, or is another user's.
      }
    }
  }
  return [...sizes.values()].reduce((sum, size) => sum + size, 0);
}
