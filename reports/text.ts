/** Text for a terminal. */
import { stripVTControlCharacters } from 'node:util';
import { z } from 'zod';
import { meanOf } from '../core/advantages';
import { selectedBlock } from '../core/credit/arrays';
import { secondsSince } from '../core/progress';
import { isFinal, type Credit, type Trial, type TrialResult } from '../core/result';
import type { CommandRun } from '../core/trajectory';
import type { StoredRequest } from '../store/requests';

/** Output from a model or a task must not be able to drive the terminal. */
export function plain(text: string): string {
  return stripVTControlCharacters(text)
    .replaceAll('\r\n', '\n')
    .replace(/[^\P{Cc}\n\t]/gu, '\uFFFD');
}

export function table(rows: string[][]): string {
  const cells = rows.map((row) => row.map((cell) => plain(cell).replace(/\s+/g, ' ')));
  const widths = (cells[0] ?? []).map((_, column) =>
    cells.reduce((widest, row) => Math.max(widest, row[column]?.length ?? 0), 0),
  );
  return cells
    .map((row) =>
      row
        .map((cell, column) => cell.padEnd(widths[column] ?? 0))
        .join('  ')
        .trimEnd(),
    )
    .join('\n');
}

export const number = (value: number | null): string =>
  value === null ? '-' : String(Math.round(value * 1000) / 1000);

export const plural = (count: number, noun: string): string => `${count} ${noun}${count === 1 ? '' : 's'}`;

export const megabytes = (bytes: number): string =>
  bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;

export const signed = (value: number): string => (value > 0 ? '+' : '') + number(value);

export function turnsOf({ start_step, end_step }: { start_step: number; end_step: number }): string {
  return start_step === end_step ? `turn ${start_step}` : `turns ${start_step}-${end_step}`;
}

/** Empty for a command that succeeded. */
export function problemOf({ returncode, timed_out, out_of_memory }: CommandRun): string {
  if (returncode === 0) return '';
  return `${timed_out ? 'timed out' : `exit ${returncode}`}${out_of_memory ? ', out of memory' : ''}`;
}

/** The judged edit and what it was worth. */
function creditLine(credit: Credit | null): string {
  if (!credit) return '-';
  const block = selectedBlock(credit);
  if (credit.status !== 'ok' || !block)
    return credit.status === 'unavailable' ? 'unavailable' : 'no eligible edit';
  const paths = block.paths.slice(0, 2).join(', ') + (block.paths.length > 2 ? ', …' : '');
  return `${signed(block.delta ?? 0)} for ${paths} (${turnsOf(block)})`;
}

/** Why a trial ended, or what it is doing. */
export function stateOf(trial: Trial): string {
  if (!isFinal(trial)) return trial.progress?.doing ?? trial.step ?? '-';
  if (trial.status === 'failed') return `error: ${trial.error?.kind}`;
  const verifier = trial.verifier_timed_out
    ? ', verifier timed out'
    : trial.verifier_broken
      ? ', verifier broken'
      : '';
  return (trial.stop_reason ?? '-') + verifier;
}

export function span(seconds: number): string {
  if (seconds < 100) return `${Math.round(seconds)} s`;
  if (seconds < 6000) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86_400)} d`;
}

export const ageOf = (time: string): string => span(secondsSince(time, Date.now()));

const askedSchema = z.object({
  agent: z.object({ name: z.string() }),
  policy: z.object({ api: z.string(), sampling: z.record(z.string(), z.unknown()) }).optional(),
});

/** What a trial was run with, as short facts. */
export function setupOf(stored: StoredRequest | null): string[] {
  const asked = askedSchema.safeParse(stored?.request).data;
  if (!stored || !asked) return [];
  return [
    `${asked.agent.name} agent${stored.model === null ? '' : ` on ${stored.model}`}`,
    ...Object.entries(asked.policy?.sampling ?? {}).map(([key, value]) => `${key} ${JSON.stringify(value)}`),
    ...(stored.run === null ? [] : [`run ${stored.run}`]),
    `trialflow ${stored.trialflow_version}`,
  ];
}

/** Nothing, unless these are several forks of one turn. `counted` names those that make up a group's baseline. */
export function valueLines(results: TrialResult[], counted?: string[]): string[] {
  const fork = results[0]?.fork_of;
  const isSame = ({ fork_of }: TrialResult): boolean =>
    fork_of?.trial === fork?.trial && fork_of?.turn === fork?.turn;
  if (!fork || results.length < 2 || !results.every(isSame)) return [];
  const rewards = results.flatMap(({ id, reward }) =>
    counted?.includes(id) === false ? [] : (reward ?? []),
  );
  const value = rewards.length > 0 ? number(meanOf(rewards)) : 'unknown';
  return [
    `Value of ${fork.trial} at turn ${fork.turn}: ${value}, from ${plural(rewards.length, 'scored fork')}`,
  ];
}

function activityOf(trial: Trial): string {
  if (isFinal(trial)) return `ended ${ageOf(trial.finished_at)} ago`;
  if (!trial.progress) return '-';
  const { doing, since, command, waiting, last_error } = trial.progress;
  const detail = doing === 'retrying' ? last_error : (waiting ?? command);
  return `for ${ageOf(since)}${detail ? `: ${detail.slice(0, 80)}` : ''}`;
}

/** `timed` adds each trial's age, and its last activity. */
export function trialTable(trials: Trial[], timed = false): string {
  const withCredit = trials.some((trial) => isFinal(trial) && trial.credit);
  const rows = trials.map((trial) => [
    trial.id,
    trial.task,
    trial.status,
    number(trial.reward),
    stateOf(trial),
    String(trial.turns),
    ...(withCredit ? [isFinal(trial) ? creditLine(trial.credit) : '-'] : []),
    ...(timed ? [ageOf(trial.submitted_at), activityOf(trial)] : []),
  ]);
  return table([
    [
      'TRIAL',
      'TASK',
      'STATUS',
      'REWARD',
      'STOP REASON',
      'TURNS',
      ...(withCredit ? ['EDIT CREDIT'] : []),
      ...(timed ? ['AGE', 'LAST ACTIVITY'] : []),
    ],
    ...rows,
  ]);
}
