/** Measures how soon trials go on after a crash, and how soon a cancel frees their slot. See docs/chaos.md. */
import { Command } from 'commander';
import { writeFileSync } from 'node:fs';
import { untilAborted } from '../system/shared-work';
import { MEASURES, type Measure } from './recovery/measures';
import { Rig } from './recovery/rig';
import { machine, runProgram, table, wholeNumber } from './support/program';

const REPEAT_LIMIT_MS = 300_000;

const options = new Command('npx tsx bench/recovery.ts')
  .description('Exits with 1 if a repeat missed its target, and with 2 if the run could not be made.')
  .option('--repeats <n>', 'of each measure', wholeNumber, 5)
  .option(
    '--only <list>',
    `measures, or the starts of their names: ${MEASURES.map(({ name }) => name).join(', ')}`,
  )
  .option('--json <file>', 'also save every figure here')
  .exitOverride(({ exitCode }) => process.exit(exitCode === 0 ? 0 : 2))
  .parse()
  .opts<{ repeats: number; only?: string; json?: string }>();

/** Seconds, in rising order. Each measure has a deployment of its own, so that none inherits another's backoff. */
async function repeat(measure: Measure, interrupted: AbortSignal): Promise<number[]> {
  const signal = AbortSignal.any([interrupted, AbortSignal.timeout(options.repeats * REPEAT_LIMIT_MS)]);
  const rig = await Rig.open(measure.slots, signal);
  try {
    await untilAborted(rig.start(), signal);
    const seconds: number[] = [];
    for (let index = 0; index < options.repeats; index++)
      seconds.push(Math.round(await untilAborted(measure.take(rig, index / options.repeats), signal)) / 1000);
    console.error(`${measure.name}: ${seconds.join(', ')} s`);
    return seconds.sort((a, b) => a - b);
  } finally {
    await rig.close();
  }
}

runProgram(async (interrupted) => {
  const prefixes = (options.only ?? '').split(',');
  const chosen = MEASURES.filter(({ name }) => prefixes.some((prefix) => name.startsWith(prefix)));
  if (chosen.length === 0 || options.repeats === 0)
    throw new Error('There is nothing to measure. See --help.');

  const rows = [];
  for (const measure of chosen) {
    const { name, from, until, targetSec } = measure;
    const seconds = await repeat(measure, interrupted);
    const median = ((seconds[(seconds.length - 1) >> 1] ?? 0) + (seconds[seconds.length >> 1] ?? 0)) / 2;
    rows.push({ name, from, until, target: targetSec, median, worst: Math.max(...seconds), seconds });
  }
  console.log(`${options.repeats} repeats each, on ${machine()}.\n`);
  console.log(
    table(
      ['From', 'Until', 'Median (s)', 'Worst (s)', 'Target (s)'],
      rows.map(({ from, until, median, worst, target }) => [
        from,
        until,
        median.toFixed(2),
        worst.toFixed(2),
        target,
      ]),
    ),
  );
  if (options.json !== undefined)
    writeFileSync(options.json, `${JSON.stringify({ machine: machine(), rows }, null, 2)}\n`);
  return rows.every(({ worst, target }) => worst <= target) ? 0 : 1;
});
