/** Finds the finished trials that `export` and `report` are asked for. It reads only the store, so it needs no Temporal. */
import pLimit from 'p-limit';
import { InputError } from '../core/errors';
import { hasLabels, labelTerms } from '../core/names';
import { parseTrialId } from '../core/request';
import type { TrialResult } from '../core/result';
import { passOver } from '../core/stored';
import type { Trajectory } from '../core/trajectory';
import { lastDraw, readRun, type Run } from '../store/runs';
import { FILE, readGroup, readResult, readTrajectory, type Store } from '../store/store';
import { plain } from './text';

export interface Selection {
  name: string;
  results: TrialResult[];
  /** The runs that were named. */
  runs: Run[];
  /** The results under each run that was named, and under "others" any that came by another name. */
  byRun: Map<string, TrialResult[]>;
  /** Their samples that have no result yet. */
  unfinished: number;
}

const leaveOut = (why: string): void => console.error(plain(`Left out. ${why}`));

/** Null if there is none, or it cannot be read. */
export const trajectoryOf = (store: Store, id: string): Promise<Trajectory | null> =>
  readTrajectory(store, id).catch(passOver(leaveOut));

const few = pLimit(16);
const readAll = (store: Store, ids: string[]): Promise<(TrialResult | null)[]> =>
  Promise.all(ids.map((id) => few(() => readResult(store, id).catch(passOver(leaveOut)))));

/** A run's groups have no record. Their samples are numbered from 0. */
async function groupOfRun(store: Store, group: string): Promise<TrialResult[]> {
  for (const results: TrialResult[] = []; ;) {
    const { result } = await lastDraw(store, `${group}-${results.length}`, leaveOut);
    if (result?.group !== group) return results;
    results.push(result);
  }
}

export async function named(
  store: Store,
  name: string,
): Promise<{ run?: Run; found: (TrialResult | null)[] }> {
  const run = await readRun(store, name);
  if (run) {
    const draws = await Promise.all(run.samples.map((id) => few(() => lastDraw(store, id, leaveOut))));
    return { run, found: draws.map(({ result }) => result ?? null) };
  }
  const members = (await readGroup(store, name))?.members.map(({ id }) => id);
  const found =
    members || (await store.has(name, FILE.result))
      ? await readAll(store, members ?? [name])
      : await groupOfRun(store, name);
  if (!found.some(Boolean))
    throw new InputError(`${store.location} has no run, finished group or finished trial "${name}".`);
  return { found };
}

async function latestRun(store: Store): Promise<string> {
  const [latest] = await store.list(FILE.run);
  if (latest) return latest.id;
  throw new InputError(
    `${store.location} has no run of "trialflow run". Choose trials with --label KEY=VALUE, --all, or their ids.`,
  );
}

/** Runs, groups and trials by name. Without a name: the whole store given `all` or labels, else the latest run. */
export async function select(
  store: Store,
  args: string[],
  { label: labels, all }: { label: Record<string, string>; all: boolean },
): Promise<Selection> {
  const terms = labelTerms(labels);
  const isSearch = args.length === 0 && (all || terms.length > 0);
  const names = isSearch || args.length > 0 ? args.map(parseTrialId) : [await latestRun(store)];
  const parts = await Promise.all(names.map((name) => named(store, name)));
  if (isSearch) {
    const oldestFirst = (await store.list(FILE.result)).map(({ id }) => id).reverse();
    parts.push({ found: (await readAll(store, oldestFirst)).filter((result) => result !== null) });
  }

  const found = parts.flatMap((part) => part.found);
  const matching = found
    .filter((result) => result !== null)
    .filter((result) => hasLabels(result.labels, labels));
  const name = [...names, ...terms].join(' ') || 'all trials';
  if (matching.length === 0) throw new InputError(`${store.location} has no finished trial for ${name}.`);
  const isKept = new Set(matching);
  const byRun = new Map<string, TrialResult[]>();
  for (const part of parts) {
    const key = part.run?.name ?? 'others';
    const own = part.found.filter((result): result is TrialResult => result !== null && isKept.has(result));
    byRun.set(key, [
      ...new Map([...(byRun.get(key) ?? []), ...own].map((result) => [result.id, result])).values(),
    ]);
  }
  return {
    name,
    byRun,
    results: [...new Map(matching.map((result) => [result.id, result])).values()],
    runs: parts.flatMap(({ run }) => run ?? []),
    unfinished: found.filter((result) => result === null).length,
  };
}
