/** Puts a line of checkpoints back: its files in a new sandbox, and its entries in a new journal. */
import { randomUUID } from 'node:crypto';
import pLimit from 'p-limit';
import type { Checkpoint, Ground, Point } from '../../core/checkpoints';
import { sha256 } from '../../core/digest';
import { InputError } from '../../core/errors';
import { DamagedError } from '../../core/stored';
import { entriesOf, routingFilesIn, type Entry } from '../../core/trajectory';
import { readCheckpoint } from '../../store/checkpoints';
import type { Store } from '../../store/store';
import { hasOwnRoot } from '../sandbox/container';
import { sh } from '../sandbox/shell';
import { SnapshotError, type Scripts } from '../workspace/scripts';
import type { Taken } from '../workspace/workspace';
import { strangers } from './changes';
import { SandboxFiles } from './files';

const READS_AT_ONCE = 8;

export type Stored = Checkpoint & Pick<Point, 'folder'>;

export function readCheckpoints(store: Store, points: Point[]): Promise<Stored[]> {
  const limit = pLimit(READS_AT_ONCE);
  return Promise.all(
    points.map((point) =>
      limit(async () => ({ ...(await readCheckpoint(store, point)), folder: point.folder })),
    ),
  );
}

/** The rows of routed experts, by the names that the entries have for them. */
export async function readRouting(store: Store, checkpoints: Stored[]): Promise<Map<string, Buffer>> {
  const found = new Map<string, Buffer>();
  for (const { folder, entries } of checkpoints)
    for (const file of routingFilesIn(entries)) {
      const rows = await store.get(folder, file);
      if (!rows) throw new DamagedError(`${store.location}/${folder}/${file} is missing`);
      found.set(file, rows);
    }
  return found;
}

export function assertSameKind(ground: Ground, isLocalSandbox: boolean): void {
  if (ground.is_local !== isLocalSandbox)
    throw new InputError(
      'The local sandbox has no root filesystem of its own, so checkpoints do not pass between it and the others. ' +
        `Use ${ground.is_local ? '--sandbox local' : 'another --sandbox'}.`,
    );
}

/**
 * Lays the checkpoints' files over a sandbox that has just been set up for the task. Safe to repeat.
 * `atStart` runs when it holds what the agent first found. Throws a SnapshotError if the sandbox cannot take them.
 */
export async function restoreFiles<T>(
  scripts: Scripts,
  { store, ground, checkpoints }: { store: Store; ground: Ground; checkpoints: Stored[] },
  atStart: () => Promise<T>,
): Promise<T> {
  assertSameKind(ground, !hasOwnRoot(scripts.sandbox));
  const files = new SandboxFiles(scripts);
  const apply = async (from: number, to?: number): Promise<void> => {
    for (const [at, { folder, layer }] of [...checkpoints.entries()].slice(from, to))
      await files.apply(`layer ${at}`, { store, trialId: folder }, layer);
  };
  const { records, processes } = await files.survey('start');
  const services = processes.services();
  const theirs = [
    ...new Set([
      ...records.flatMap((each) => (services.own(each) ? each.path : [])),
      ...services.open.keys(),
    ]),
  ];
  const [first] = checkpoints;
  if (first?.layer.names) {
    const names = await store.get(first.folder, first.layer.names.file);
    if (!names || sha256(names) !== first.layer.names.sha256)
      throw new SnapshotError(`${first.layer.names.file} has changed in the store`);
    await files.onPaths('remove', strangers(records, names, theirs));
  }
  await apply(0, 1);
  const found = await atStart();
  const held = theirs.filter((path) => !/^\.\/(dev|proc|\.trialflow[^/]*)\//.test(path));
  if (held.length > 0) await files.onPaths('hold', held);
  await apply(1);
  if (held.length > 0) await files.onPaths('put_back', held);
  const { state } = scripts.sandbox.paths;
  // What an interrupted attempt has uploaded goes. The final patch tells old files from new by the time of the other.
  const tidy = sh`rm -f -- ${state}/*-*-*-*-*; touch -c -d ${`@${ground.began_at / 1000}`} -- ${state}/git/workspace`;
  await scripts.shell(randomUUID(), 'tidying up', tidy);
  return found;
}

/** The entries, with the new sandbox's own `baseline`. If that is another tree, the turns' snapshots say nothing about it. */
export function rebased(entries: Entry[], baseline: Taken): { entries: Entry[]; isSame: boolean } {
  const [first] = entriesOf(entries, 'snapshot');
  const treeOf = (taken: Taken | undefined): string | undefined =>
    taken && 'tree' in taken ? taken.tree : undefined;
  const isSame = treeOf(first?.data) === treeOf(baseline);
  const lost = {
    unavailable: "the checkpoint was restored on an image whose workspace is not the first one's",
  };
  return {
    isSame,
    entries: entries.map((entry) =>
      entry.type !== 'snapshot' || (isSame && entry !== first)
        ? entry
        : { ...entry, data: entry === first ? baseline : lost },
    ),
  };
}
