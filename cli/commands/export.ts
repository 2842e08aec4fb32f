import { appendFile } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { z } from 'zod';
import { firstOwnTurn } from '../../core/checkpoints';
import { InputError } from '../../core/errors';
import type { TrialResult } from '../../core/result';
import { atifOf } from '../../reports/formats/atif';
import { jsonText, write, writeJson } from '../../reports/formats/common';
import { writeHarborJob } from '../../reports/formats/harbor';
import { sftOf } from '../../reports/formats/sft';
import { writePredictions } from '../../reports/formats/swebench';
import { select, trajectoryOf } from '../../reports/selection';
import { plain, plural } from '../../reports/text';
import { openStore } from '../../store/open';
import type { Store } from '../../store/store';
import { listDir } from '../../system/files';
import { slug } from '../batch/plan';
import { amount, parseFlags, reward } from '../options/flag-values';
import { noteUnfinished, selectionSchema, writingTo } from '../options/selection';
import { readSettings } from '../options/settings';

const exportSchema = selectionSchema.extend({
  format: z.enum(['harbor', 'atif', 'swebench', 'sft'], 'must be harbor, atif, swebench or sft'),
  minReward: reward.optional(),
  sample: amount.refine(Number.isInteger, 'must be a whole number').optional(),
});

async function writeTrajectories(store: Store, results: TrialResult[], dir: string): Promise<number> {
  let written = 0;
  for (const result of results) {
    const atif = atifOf(result, await trajectoryOf(store, result.id));
    if (!atif) continue;
    await writeJson(join(dir, `${result.id}.json`), atif);
    written++;
  }
  if (written < results.length)
    console.error(`Left out ${plural(results.length - written, 'trial')} without a turn.`);
  return written;
}

async function writeConversations(store: Store, results: TrialResult[], file: string): Promise<number> {
  let written = 0;
  await write(file, '');
  for (const { id } of results) {
    const trajectory = await trajectoryOf(store, id);
    const conversation = trajectory && sftOf(trajectory);
    if (!conversation) continue;
    await appendFile(file, `${jsonText(conversation)}\n`);
    written++;
  }
  if (written < results.length)
    console.error(`Left out ${plural(results.length - written, 'trial')} without a reply.`);
  const forks = results.filter((result) => firstOwnTurn(result) > 0).length;
  if (forks > 0)
    console.error(
      `The inherited replies of ${plural(forks, 'fork')} have "weight": 0. A trainer that ignores it learns them once for each fork.`,
    );
  return written;
}

export async function main(args: string[], commandFlags: unknown): Promise<number> {
  const { format, sample, minReward, out: given, ...filter } = parseFlags(exportSchema, commandFlags);
  if (sample !== undefined && format !== 'swebench')
    throw new InputError('--sample is for --format swebench.');
  const settings = readSettings(commandFlags, { waiting: false });
  const store = await openStore(settings.trialsDir);
  const selection = await select(store, args, filter);
  // A trial without a reward is no example to learn from.
  const least = minReward ?? (format === 'sft' ? -Infinity : undefined);
  if (least !== undefined)
    selection.results = selection.results.filter(
      (result) => result.reward !== null && result.reward >= least,
    );
  if (selection.results.length === 0)
    throw new InputError(
      `No trial of ${selection.name} has a reward${minReward === undefined ? '' : ` of ${minReward} or more`}.`,
    );
  const name = slug(selection.name);
  const out = resolve(
    given ??
      {
        harbor: join('jobs', name),
        atif: `${name}-atif`,
        swebench: `${name}.preds.jsonl`,
        sft: `${name}.sft.jsonl`,
      }[format],
  );
  // Readers take all that is in the folder, so trials of an earlier export would be counted too.
  if ((format === 'harbor' || format === 'atif') && listDir(out).length > 0)
    throw new InputError(`${out} is not empty. Remove it, or give another --out.`);

  const wrote = await writingTo(out, async () => {
    if (format === 'atif') return plural(await writeTrajectories(store, selection.results, out), 'ATIF file');
    if (format === 'sft')
      return plural(await writeConversations(store, selection.results, out), 'conversation');
    if (format === 'harbor') {
      await writeHarborJob(store, selection, out, settings.tasksDir);
      return `a Harbor job of ${plural(selection.results.length, 'trial')}`;
    }
    const { written, notes } = await writePredictions(store, selection.results, out, sample ?? 0);
    for (const note of notes) console.error(note);
    return plural(written, 'prediction');
  });
  noteUnfinished(selection);
  console.log(plain(`Wrote ${wrote} to ${out}`));
  return 0;
}
