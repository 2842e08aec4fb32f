/**
 * The rest of the work: what changed in the workspace and a patch cannot hold. That is ignored and very large files, empty folders,
 * pipes, hard links, modes and owners. Without it a new sandbox would not get the verdict that the agent's does. See rest.sh.
 */
import { isCachePath } from '../../core/credit/test-paths';
import type { TrialSpec } from '../../core/request';
import { FILE } from '../../store/store';
import type { PatchRef } from '../../store/work';
import { decodePath, fieldsOf, listOf, splitAtEmpty } from './paths';
import { asUnavailable, type Scripts } from './scripts';
import { Transfer, type Shelf } from './transfer';

/** The smallest files are taken first. */
const MAX_REST_MIB = 1024;
/** What an archive spends on an entry, besides its content. */
const HEADER_KIB = 2;

const RECORD = /^(\w) (\d+) (\d+:\d+) (\d+) (\d+) \S+ (\.(?:\/.+)?)$/s;

interface Entry {
  /** As find's %y, or "e" for an empty folder. */
  type: string;
  mode: string;
  owner: string;
  links: number;
  kib: number;
}

/** By path, which starts with "." and has a character for each byte. */
type Entries = Map<string, Entry>;

/** `drop_test_changes` promises that only what can be read in the patch is graded. */
export const carriesRest = ({ verify, guards }: Pick<TrialSpec, 'verify' | 'guards'>): boolean =>
  verify === 'fresh' && !guards.drop_test_changes;

function entriesIn(records: Buffer[]): Entries {
  const entries: Entries = new Map();
  for (const record of records) {
    const [, type = '', mode = '', owner = '', links, kib, path] =
      RECORD.exec(record.toString('latin1')) ?? [];
    if (path !== undefined && !/\/\.{0,2}(\/|$)/.test(path))
      entries.set(path, { type, mode, owner, links: Number(links), kib: Number(kib) });
  }
  return entries;
}

const kindOf = ({ type }: Entry): string => (type === 'e' ? 'd' : type);
const nameOf = (path: string): string => decodePath(Buffer.from(path.slice(2), 'latin1'));
const parentsOf = (path: string): string[] =>
  [...path.matchAll(/\//g)].map(({ index }) => path.slice(0, index));

/** Whether the entry will be right without our help, given that a patch's files and their folders are made for `owner`. */
function followsFromPatch(now: Entry, was: Entry | undefined, isInPatch: boolean, owner: string): boolean {
  if (now.type === 'd' && was && kindOf(was) === 'd') return now.mode === was.mode && now.owner === was.owner;
  if (!isInPatch || now.owner !== owner) return false;
  if (now.type === 'd') return now.mode === '755';
  return now.type === 'l' || (now.type === 'f' && now.links === 1 && /^(644|755)$/.test(now.mode));
}

function removedPaths(start: Entries, end: Entries, patched: Set<string>): string[] {
  const gone = new Set<string>();
  for (const [path, was] of start) {
    const now = end.get(path);
    const isLeftToPatch = kindOf(was) !== 'd' && patched.has(nameOf(path));
    if (path !== '.' && !isLeftToPatch && (!now || kindOf(now) !== kindOf(was))) gone.add(path);
  }
  return [...gone].filter((path) => !parentsOf(path).some((parent) => gone.has(parent)));
}

/** Notes what the workspace holds before the agent acts. Where that fails, the patch alone is graded. */
export async function listStart(scripts: Scripts): Promise<void> {
  await scripts.run('list start', 'rest', 'list_start').catch(asUnavailable);
}

/** Stores what has changed since `listStart`, beyond the `patched` paths. `omitted` is what there was no room for. */
export async function saveRest(
  scripts: Scripts,
  shelf: Shelf,
  patched: Set<string>,
  user: string | undefined,
): Promise<{ rest?: PatchRef['rest']; omitted: string[] }> {
  const [admin, ...records] = fieldsOf(await scripts.ask('list changes', 'rest', 'list_changes'));
  const [before, after] = splitAtEmpty(records);
  const [start, end] = [entriesIn(before), entriesIn(after)];
  const owner = (await scripts.ownerFor(user)) || String(admin);

  const made = new Set([...patched].flatMap((name) => [name, ...parentsOf(name)]));
  const [packed, omitted]: [Set<string>, string[]] = [new Set(), []];
  let roomKib = 1024 * MAX_REST_MIB;
  for (const [path, now] of [...end].sort(([, a], [, b]) => a.kib - b.kib)) {
    const name = nameOf(path);
    if (!'fldep'.includes(now.type) || isCachePath(kindOf(now) === 'd' ? `${name}/` : name)) continue;
    if (followsFromPatch(now, start.get(path), made.has(name), owner)) continue;
    roomKib -= now.kib + HEADER_KIB;
    if (roomKib < 0) omitted.push(name);
    else for (const one of [...parentsOf(path), path]) packed.add(one);
  }

  const transfer = new Transfer(scripts, shelf);
  const gone = removedPaths(start, end, patched);
  const removed = gone.length > 0 ? await transfer.put(FILE.restRemoved, listOf(gone)) : undefined;
  if (packed.size === 0) return { rest: removed && { removed }, omitted };
  // Files may grow before they are packed.
  const maxMib = 2 * MAX_REST_MIB;
  const list = await scripts.send(listOf([...packed].sort()));
  const out = await scripts.run('pack', 'rest', 'pack', list, String(maxMib));
  const archive = out === null ? undefined : await transfer.save(FILE.restArchive, out, maxMib);
  return { rest: { removed, archive }, omitted };
}
