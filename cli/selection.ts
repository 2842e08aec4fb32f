/** Finds the finished trials that `export` and `report` are asked for. It reads only the store, so it needs no Temporal. */
import pLimit from 'p-limit';
import { z } from 'zod';
import { lastDraw, readRun, type Run } from '../activities/store/runs';
import { FILE, readGroup, readResult, type Store } from '../activities/store/store';
import { InputError, messageOf } from '../core/errors';
import { hasLabels, labelTerms } from '../core/names';
import { parseTrialId } from '../core/request';
import type { TrialResult } from '../core/result';
import { pairs } from './flag-values';
import { plural } from './text';

export const selectionSchema = z.object({
  label: pairs,
  all: z.boolean().default(false),
  out: z.string().min(1, 'must be a path').optional(),
});

export interface Selection {
  name: string;
  results: TrialResult[];
  /** The runs that were named. */
  runs: Run[];
  /** Their samples that have no result yet. */
  unfinished: number;
}

const few = pLimit(16);
const readAll = (store: Store, ids: string[]): Promise<(TrialResult | null)[]> =>
  Promise.all(ids.map((id) => few(() => readResult(store, id))));

async function named(store: Store, name: string): Promise<{ run?: Run; found: (TrialResult | null)[] }> {
  const run = await readRun(store, name);
  if (run) {
    const draws = await Promise.all(run.samples.map((id) => few(() => lastDraw(store, id))));
    return { run, found: draws.map(({ result }) => result ?? null) };
  }
  const members = (await readGroup(store, name))?.members.map(({ id }) => id);
  const found = (await readAll(store, members ?? [name])).filter((result) => result !== null);
  if (found.length === 0)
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
    parts.push({ found: await readAll(store, oldestFirst) });
  }

  const found = parts.flatMap((part) => part.found);
  const matching = found
    .filter((result) => result !== null)
    .filter((result) => hasLabels(result.labels, labels));
  const name = [...names, ...terms].join(' ') || 'all trials';
  if (matching.length === 0) throw new InputError(`${store.location} has no finished trial for ${name}.`);
  return {
    name,
    results: [...new Map(matching.map((result) => [result.id, result])).values()],
    runs: parts.flatMap(({ run }) => run ?? []),
    unfinished: found.filter((result) => result === null).length,
  };
}

export function noteUnfinished({ unfinished }: Selection): void {
  if (unfinished > 0) console.error(`Left out ${plural(unfinished, 'unfinished trial')}.`);
}

/** Turns the file system's refusals into a message. */
export async function writingTo<T>(out: string, work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (error) {
    if (!(error instanceof Object && 'syscall' in error)) throw error;
    throw new InputError(`Cannot write ${out} (${messageOf(error)}). Give another --out.`);
  }
}
