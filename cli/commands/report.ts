import { resolve } from 'node:path';
import { select } from '../../reports/selection';
import { megabytes, plain, plural } from '../../reports/text';
import { writeReport } from '../../reports/write';
import { openStore } from '../../store/open';
import { slug } from '../batch/plan';
import { amount, parseFlags } from '../options/flag-values';
import { noteUnfinished, selectionSchema, writingTo } from '../options/selection';
import { readSettings } from '../options/settings';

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
  console.log(
    plain(`Wrote a report of ${plural(selection.results.length, 'trial')} (${megabytes(bytes)}) to ${out}`),
  );
  return 0;
}
