import { mkdir } from 'node:fs/promises';
import { install, readEntry } from '../../activities/programs/install';
import { nodeDir } from '../../activities/programs/node';
import { bundledNames, Shelf } from '../../activities/programs/shelf';
import { Leases } from '../../activities/state/leases';
import { table } from '../../reports/text';
import { withLock } from '../../system/lock';
import { readSettings } from '../options/settings';

export function list(_args: string[], flags: unknown): Promise<number> {
  const shelf = new Shelf(readSettings(flags, { waiting: false }).dataDir);
  const rows = [...new Set([...bundledNames(), ...shelf.names])].sort().map((name) => {
    const installed = shelf.get(name);
    const version = installed ? installed.release : readEntry(name).entry.version;
    return [name, version ?? '-', installed ? 'installed' : 'not installed'];
  });
  console.log(table([['AGENT', 'VERSION', 'STATE'], ...rows]));
  return Promise.resolve(0);
}

export async function add(args: string[], flags: unknown): Promise<number> {
  const { dataDir } = readSettings(flags, { waiting: false });
  const [shelf, all] = [new Shelf(dataDir), args.map(readEntry)];
  await mkdir(shelf.root, { recursive: true });
  // Pruning must not meet another install's unfinished folder.
  await withLock(shelf.files, async () => {
    for (const wanted of all) {
      const label = [wanted.name, wanted.entry.version ?? []].flat().join(' ');
      console.error(`Installing ${label}…`);
      console.log(`${label} ${(await install(shelf, wanted)) ? 'is installed' : 'was installed already'}.`);
    }
    const inUse = new Leases(dataDir).all().flatMap(({ data: { program } }) => [program?.dir, program?.node]);
    await shelf.prune([...inUse, nodeDir(shelf)]);
  });
  return 0;
}
