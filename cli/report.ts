import { resolve } from 'node:path';
import { openStore } from '../activities/store/open';
import { amount, parseFlags } from './flag-values';
import { slug } from './plan';
import { writeReport } from './report/write';
import { noteUnfinished, select, selectionSchema, writingTo } from './selection';
import { readSettings } from './settings';
import { plain, plural } from './text';

const reportSchema = selectionSchema.extend({ maxSizeMb: amount.refine((mb) => mb > 0, 'must be above 0') });

export async function main(args: string[], commandFlags: unknown): Promise<number> {
  const { out: given, maxSizeMb, ...filter } = parseFlags(reportSchema, commandFlags);
  const store = await openStore(readSettings(commandFlags, { waiting: false }).trialsDir);
  const selection = await select(store, args, filter);
  const out = resolve(given ?? `${slug(selection.name)}.html`);
  const { bytes, shortened } = await writingTo(out, () =>
    writeReport(store, selection, out, 1e6 * maxSizeMb),
  );
  noteUnfinished(selection);
  if (shortened > 0)
    console.error(
      `Shortened the text of ${plural(shortened, 'trial')} to fit. Raise --max-size-mb for more of it.`,
    );
  const size = bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
  console.log(plain(`Wrote a report of ${plural(selection.results.length, 'trial')} (${size}) to ${out}`));
  return 0;
}
