/** One trial, as the page shows it. */
import { truncate } from '../core/truncate';
import { FILE, readTrajectory, readVerifierOutput, type Store } from '../store/store';
import { overviewOf } from '../core/checkpoints';
import { isFinal, type Trial } from '../core/result';
import { nullIfDamaged, passOver } from '../core/stored';
import { readLine } from '../store/checkpoints';
import { forkOfIn, readRequest, type StoredRequest } from '../store/requests';
import { reasoningOf, textOf, type Trajectory } from '../core/trajectory';
import { logIn, turnsIn, type Turn } from '../core/turns';
import { plain, problemOf, setupOf } from './text';
import type { Action, FileDiff, TrialDetail, TurnDetail } from './data';
import { filesIn } from './diff';
import type { Families } from './forks';

const MAX_FILES = 300;

export interface Material extends Pick<TrialDetail, 'fork_of' | 'checkpoints' | 'family'> {
  result: Trial;
  request: StoredRequest | null;
  trajectory: Trajectory | null;
  diff: FileDiff[] | null;
  verifierOutput: string;
  notes: string[];
}

/** Adds what has to do with forks and checkpoints. */
export async function withForks(store: Store, material: Material, families?: Families): Promise<Material> {
  const { result, request } = material;
  const line = isFinal(result) ? null : await readLine(store, result.id).catch(nullIfDamaged);
  const { fork_of, checkpoints } = isFinal(result)
    ? result
    : { fork_of: forkOfIn(request), checkpoints: line ? overviewOf(line) : undefined };
  return { ...material, fork_of, checkpoints, family: await families?.of({ ...result, fork_of }) };
}

export async function readMaterial(
  store: Store,
  result: Trial,
  read = readTrajectory(store, result.id),
): Promise<Material> {
  const notes: string[] = [];
  const [trajectory, patch, verifierOutput, request] = await Promise.all([
    // One damaged file should not cost the report of a whole run.
    read.catch(passOver((message) => notes.push(message))),
    store.get(result.id, FILE.finalPatch),
    isFinal(result) ? readVerifierOutput(store, result) : '',
    readRequest(store, result.id).catch(nullIfDamaged),
  ]);
  const diff = patch && filesIn(patch.toString());
  if (diff && diff.length > MAX_FILES)
    notes.push(`The diff shows ${MAX_FILES} of the ${diff.length} files that changed.`);
  return {
    result,
    request,
    trajectory,
    diff: diff?.slice(0, MAX_FILES) ?? null,
    verifierOutput,
    notes,
  };
}

function turnDetail(
  { turn, prompt, reply, runs, answers, changed, sequence }: Turn,
  cut: (text: string) => string,
): TurnDetail {
  const actions = runs.map(({ data, elapsed_ms }): Action => {
    const is_command = 'command' in data;
    return {
      input: cut(is_command ? data.command : `${data.name} ${data.arguments}`),
      is_command,
      output: cut(data.output + ((is_command && data.stderr) || '')),
      problem: is_command ? problemOf(data) : '',
      seconds: elapsed_ms / 1000,
    };
  });
  return {
    turn,
    sequence,
    prompt: prompt.map((message) => ({ role: message.role, text: cut(textOf(message)) })),
    reasoning: cut((reply && reasoningOf(reply.data.message)) ?? ''),
    reply: reply ? cut(textOf(reply.data.message)) : '',
    model_seconds: reply ? reply.elapsed_ms / 1000 : null,
    actions,
    correction: runs.length > 0 ? '' : cut(answers.map(textOf).join('\n')),
    changed: changed.slice(0, MAX_FILES),
  };
}

/** No text keeps more than `maxLength` characters, and no file's diff more than five times that. At 0 only the result is left. */
export function detailOf(
  { result, request, trajectory, diff, verifierOutput, notes, ...forks }: Material,
  maxLength: number,
): TrialDetail {
  const whole = `"trialflow show ${result.id} --full" prints all of it.`;
  if (maxLength === 0) {
    const note = `This trial's turns and diff did not fit in --max-size-mb. ${whole}`;
    return { result, turns: [], diff: null, verifier_output: '', notes: [...notes, note] };
  }
  const shortened = new Set<string>();
  const cut = (text: string, length = maxLength): string => {
    const kept = text.length > length ? truncate(text, length, 'middle') : text;
    if (kept !== text) shortened.add(`Long text has lost its middle here, at [truncated]. ${whole}`);
    return plain(kept);
  };
  return {
    result: isFinal(result) ? result : { ...result, progress: trajectory?.progress ?? result.progress },
    ...forks,
    setup: setupOf(request).map((fact) => cut(fact)),
    turns: turnsIn(trajectory?.entries ?? []).map((turn) => turnDetail(turn, cut)),
    diff: diff && diff.map((file) => ({ ...file, hunks: cut(file.hunks, 5 * maxLength) })),
    verifier_output: cut(verifierOutput),
    log: cut(logIn(trajectory?.entries ?? [])),
    notes: [...notes, ...shortened],
  };
}
