/** What the store has of a trial's sandbox, for `trialflow shell`. */
import {
  hasFiles,
  listTurns,
  overviewOf,
  pointsUpTo,
  type Ground,
  type Line,
  type Point,
} from '../core/checkpoints';
import { InputError } from '../core/errors';
import { REMOVED } from '../core/forks';
import type { TrialSpec } from '../core/request';
import type { TrialResult } from '../core/result';
import { readLine } from './checkpoints';
import { readRequest, specIn } from './requests';
import { FILE, readResult, type Store } from './store';
import { readWork } from './work';

export interface Remains {
  id: string;
  spec: TrialSpec;
  /** The first release pinned no task, and noted only its folder. */
  task: { sha256: string } | { dir: string };
  /** Without it, there is the patch. */
  line?: { ground: Ground; points: Point[] };
  /** Where this falls short of the sandbox as the trial left it. */
  notes: string[];
}

type Choice = { points?: Point[]; notes: string[] };

function fromCheckpoint(points: Point[], ...notes: string[]): Choice {
  const { state, why = 'a process was running' } = points.at(-1) ?? {};
  const inexact = `This checkpoint is not exact: ${why}. Only its files are here.`;
  return { points, notes: state === 'inexact' ? [...notes, inexact] : notes };
}

/** What comes nearest to the trial's end. */
function latest(id: string, line: Line | null, result: TrialResult | null, hasPatch: boolean): Choice {
  const all = line?.points ?? [];
  const points = all.slice(0, all.findLastIndex(hasFiles) + 1);
  const last = points.at(-1);
  const isCutShort = !result || result.status === 'aborted';
  if (last?.end && last === all.at(-1) && !isCutShort && last.step + 1 >= (result.steps?.length ?? 0))
    return fromCheckpoint(points);

  const why = all.at(-1) === last ? undefined : all.at(-1)?.why;
  const lack = `has no checkpoint of its end${why === undefined ? '' : ` (${why})`}`;
  if (last && (isCutShort || !hasPatch)) {
    const state = result ? (isCutShort ? 'was cancelled' : lack) : 'has not finished';
    const when = last.end ? 'where its agent stopped' : `before turn ${last.turn}`;
    return fromCheckpoint(points, `The trial ${state}. This is its latest checkpoint, from ${when}.`);
  }
  if (!hasPatch)
    throw new InputError(
      result
        ? `The trial "${id}" left neither a checkpoint nor a patch: ${result.no_patch ?? result.error?.message ?? `it was ${result.status}`}`
        : `The trial "${id}" has not finished, and has no checkpoint yet.`,
    );
  const turns = listTurns(overviewOf({ points, inherited: 0 }).turns);
  const patch = `The trial ${lack}, so this is its patch over a new sandbox. Only the workspace is as it left it.`;
  return { notes: [turns ? `${patch} --turn takes ${turns}.` : patch] };
}

/** As it was before `turn`, or else at its end. Throws an InputError that says why neither can be had. */
export async function readRemains(store: Store, id: string, turn: number | undefined): Promise<Remains> {
  for (const [file, kind] of [
    [FILE.group, 'group'],
    [FILE.run, 'run'],
  ] as const)
    if (await store.has(id, file))
      throw new InputError(`"${id}" is a ${kind}. Name one of its trials, which "trialflow ls" lists.`);
  const [request, result, line, hasPatch] = await Promise.all([
    readRequest(store, id),
    readResult(store, id),
    readLine(store, id),
    store.has(id, FILE.work),
  ]);
  if (!request && !result) throw new InputError(`${store.location} has no trial "${id}".`);
  const { points, notes } =
    turn === undefined
      ? latest(id, line, result, hasPatch)
      : fromCheckpoint(pointsUpTo(id, line?.points ?? [], turn));
  const ground = line?.ground;
  if (points && !ground) throw new InputError(`${store.location} has lost the checkpoints of "${id}".`);

  const spec = specIn(request ?? { request: await readWork(store, id) }, id);
  const variables = Object.entries(spec.env ?? {});
  const secrets = variables.flatMap(([name, value]) => (value === REMOVED ? name : []));
  if (secrets.length > 0) notes.push(`Secrets are not stored, so these are unset: ${secrets.join(', ')}.`);
  const sha256 = ground?.task.sha256 ?? result?.task_sha256;
  if (sha256 === undefined)
    notes.push("The trial's task was not pinned, so this is the task as it is today.");
  return {
    id,
    spec: { ...spec, env: Object.fromEntries(variables.filter(([name]) => !secrets.includes(name))) },
    task: sha256 === undefined ? { dir: (await readWork(store, id)).task_dir } : { sha256 },
    line: points && ground && { ground, points },
    notes,
  };
}
