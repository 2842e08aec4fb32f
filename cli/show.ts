import { join } from 'node:path';
import { z } from 'zod';
import { textOf } from '../activities/agent/actions';
import { readJournal } from '../activities/agent/journal';
import { Leases } from '../activities/slots/leases';
import { openStore } from '../activities/store/open';
import { FILE, readResult, readTrajectory, readVerifierOutput } from '../activities/store/store';
import { parseTrialId } from '../core/request';
import { isFinal, type Credit, type PathList, type TrialResult } from '../core/result';
import { entriesOf, type Entry } from '../core/trajectory';
import { parseFlags } from './flag-values';
import { withTrials } from './session';
import { readSettings } from './settings';
import { number, plain, problemOf, signed, stateOf, table, turnsOf } from './text';

const showSchema = z.object({ full: z.boolean().default(false), json: z.boolean().default(false) });

type Excerpt = (text: string, prefix: string, maxLines: number) => string[];

function excerpt(text: string, prefix: string, maxLines: number): string[] {
  const lines = text.trim() === '' ? [] : text.trimEnd().split('\n');
  const half = Math.floor(maxLines / 2);
  const kept =
    lines.length <= maxLines + 1
      ? lines
      : [...lines.slice(0, half), `… ${lines.length - 2 * half} more lines (--full)`, ...lines.slice(-half)];
  return kept.map((line) => prefix + line);
}

function turnLines(entries: Entry[], cut: Excerpt): string[] {
  let shownTurn: number | undefined;
  const [opening] = entriesOf(entries, 'messages');
  const turnsThatRan = new Set(
    entries.filter(({ type }) => type === 'command' || type === 'tool').map(({ turn }) => turn),
  );
  return entries.flatMap((entry) => {
    const lines: string[] = [];
    if (entry.type === 'reply') lines.push(...cut(textOf(entry.data.message), '  ', 8));
    // After the opening prompt, an answer in a turn that ran nothing is a correction.
    if (entry.type === 'messages' && entry !== opening && !turnsThatRan.has(entry.turn))
      lines.push(...entry.data.flatMap((message) => cut(textOf(message), '  ! ', 4)));
    if (entry.type === 'snapshot' && 'changed' in entry.data && entry.data.changed.length > 0)
      lines.push(...cut(entry.data.changed.join('\n'), '  changed: ', 6));
    if (entry.type === 'command') {
      const { command, output, returncode } = entry.data;
      lines.push(...cut(command, '  $ ', 30), ...cut(output, '    ', 10));
      if (returncode !== 0) lines.push(`    [${problemOf(entry.data)}]`);
    }
    if (entry.type === 'tool') {
      const { name, arguments: args, output, reward } = entry.data;
      lines.push(...cut(`${name} ${args}`, '  > ', 30), ...cut(output, '    ', 10));
      if (reward !== null) lines.push(`    [reward ${number(reward)}]`);
    }
    if (lines.length === 0 || entry.turn === shownTurn) return lines;
    shownTurn = entry.turn;
    return ['', `Turn ${entry.turn}`, ...lines];
  });
}

const pathsText = ({ paths, paths_omitted }: PathList): string =>
  paths.join(', ') + (paths_omitted ? ` and ${paths_omitted} more` : '');

function creditLines({ status, why, selected, blocks, arrays }: Credit): string[] {
  const rows = blocks.map((block) => [
    `${block.idx}${block.idx === selected ? ' (selected)' : ''}`,
    turnsOf(block),
    block.reason,
    block.delta === null ? (block.why ?? '-') : signed(block.delta),
    pathsText(block),
  ]);
  const listing =
    rows.length > 0
      ? excerpt(table([['BLOCK', 'TURNS', 'REASON', 'DELTA', 'PATHS'], ...rows]), '  ', Infinity)
      : [];
  return [
    '',
    `Credit: ${status}${why === undefined ? '' : `, because ${why}`}`,
    ...listing,
    ...(arrays?.capped ? [`  The cap binds: the arrays are scaled by ${number(arrays.scale)}.`] : []),
  ];
}

function verdictLines(result: TrialResult, verifierOutput: string, cut: Excerpt): string[] {
  const { reward, rewards, error, stop_detail, retries, timings, credit, test_changes: tests } = result;
  return [
    '',
    `Verdict: ${reward === null ? 'no reward' : `reward ${number(reward)}`}${rewards ? `  ${JSON.stringify(rewards)}` : ''}`,
    ...(result.steps ?? []).map(
      (step) =>
        `  Step ${step.name}: ${step.not_run === null ? JSON.stringify(step.rewards) : `not run: ${step.not_run}`}`,
    ),
    ...cut(verifierOutput, '    ', 10),
    ...(stop_detail === null ? [] : [`The sandbox broke: ${stop_detail}`]),
    ...(tests?.paths.length
      ? [`Changed tests${tests.dropped ? ', not graded' : ''}: ${pathsText(tests)}`]
      : []),
    ...(error ? [`Error (${error.kind}): ${error.message}`] : []),
    ...(credit ? creditLines(credit) : []),
    '',
    ...retries.map(({ step, attempt, cause }) => `Retried ${step} (attempt ${attempt}): ${cause}`),
    `Seconds: ${Object.entries(timings)
      .map(([step, seconds]) => `${step} ${number(seconds)}`)
      .join(', ')}`,
  ];
}

export async function main([given]: string[], flags: unknown): Promise<number> {
  const { full, json } = parseFlags(showSchema, flags);
  const settings = readSettings(flags, { waiting: false });
  const id = parseTrialId(given);
  const store = await openStore(settings.trialsDir);
  // A finished trial needs no Temporal.
  const trial = (await readResult(store, id)) ?? (await withTrials(settings, (trials) => trials.get(id)));
  if (json) {
    console.log(JSON.stringify(trial, null, 2));
    return 0;
  }

  const cut: Excerpt = (text, prefix, maxLines) => excerpt(text, prefix, full ? Infinity : maxLines);
  const stored = async (file: string): Promise<string | undefined> => (await store.get(id, file))?.toString();
  const entries =
    (await readTrajectory(store, id))?.entries ??
    new Leases(join(settings.dataDir, 'slots'), 0).all(id).flatMap(readJournal);
  const patch = await stored(FILE.finalPatch);
  const lines = [
    `${id}: ${trial.status} (${stateOf(trial)}), task ${trial.task}, ${trial.turns} ${trial.turns === 1 ? 'turn' : 'turns'}`,
    ...turnLines(entries, cut),
    ...(patch === undefined
      ? []
      : ['', patch === '' ? 'Patch: no changes' : 'Patch', ...cut(patch, '  ', 200)]),
    ...(isFinal(trial) ? verdictLines(trial, await readVerifierOutput(store, trial), cut) : []),
  ];
  console.log(plain(lines.join('\n')));
  return 0;
}
