import { join, resolve } from 'node:path';
import { z } from 'zod';
import { listDir } from '../activities/files';
import { openStore } from '../activities/store/open';
import { readTrajectory, type Store } from '../activities/store/store';
import { InputError } from '../core/errors';
import type { TrialResult } from '../core/result';
import { amount, parseFlags } from './flag-values';
import { atifOf } from './formats/atif';
import { writeJson } from './formats/common';
import { writeHarborJob } from './formats/harbor';
import { writePredictions } from './formats/swebench';
import { slug } from './plan';
import { noteUnfinished, select, selectionSchema, writingTo } from './selection';
import { readSettings } from './settings';
import { plain, plural } from './text';

const exportSchema = selectionSchema.extend({
  format: z.enum(['harbor', 'atif', 'swebench'], 'must be harbor, atif or swebench'),
  sample: amount.refine(Number.isInteger, 'must be a whole number').optional(),
});

async function writeTrajectories(store: Store, results: TrialResult[], dir: string): Promise<number> {
  let written = 0;
  for (const result of results) {
    const atif = atifOf(result, await readTrajectory(store, result.id));
    if (!atif) continue;
    await writeJson(join(dir, `${result.id}.json`), atif);
    written++;
  }
  if (written < results.length)
    console.error(`Left out ${plural(results.length - written, 'trial')} without a turn.`);
  return written;
}

export async function main(args: string[], commandFlags: unknown): Promise<number> {
  const { format, sample, out: given, ...filter } = parseFlags(exportSchema, commandFlags);
  if (sample !== undefined && format !== 'swebench')
    throw new InputError('--sample is for --format swebench.');
  const settings = readSettings(commandFlags, { waiting: false });
  const store = await openStore(settings.trialsDir);
  const selection = await select(store, args, filter);
  const name = slug(selection.name);
  const out = resolve(
    given ?? { harbor: join('jobs', name), atif: `${name}-atif`, swebench: `${name}.preds.jsonl` }[format],
  );
  // Readers take all that is in the folder, so trials of an earlier export would be counted too.
  if (format !== 'swebench' && listDir(out).length > 0)
    throw new InputError(`${out} is not empty. Remove it, or give another --out.`);

  const wrote = await writingTo(out, async () => {
    if (format === 'atif') return plural(await writeTrajectories(store, selection.results, out), 'ATIF file');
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
