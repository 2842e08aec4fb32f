/** Measures trialflow's overhead beside its peers'. See docs/performance.md. */
import { Command } from 'commander';
import { machine, runProgram, table } from '../support/program';
import { dataset, growth, start } from './alone';
import { checkpoints, checkpointsAtOnce, restores } from './checkpoints';
import { emptyWorkflows } from './floors';
import { kubernetes } from './kubernetes';
import { listing } from './listing';
import { figure, type Measure, type Row } from './measure';
import { added, command as ownLoop, throughput, trials, turn } from './peers';
import { relay } from './relay';
import { memory, scale } from './scale';
import { step } from './step';
import { credit, firstCall, order, prefetch, queueing } from './waits';

const MEASURES: Record<string, Measure> = {
  step,
  order,
  'first-call': firstCall,
  credit,
  prefetch,
  queueing,
  turn,
  command: ownLoop,
  relay,
  throughput,
  trials,
  'empty-workflows': emptyWorkflows,
  added,
  growth,
  start,
  dataset,
  scale,
  memory,
  listing,
  checkpoints,
  'checkpoints-at-once': checkpointsAtOnce,
  restores,
  kubernetes,
};
/** The other needs .ci/with-cluster. */
const ON_DOCKER = Object.keys(MEASURES).filter((name) => name !== 'kubernetes');

const command = new Command('npx tsx bench/overhead/main.ts')
  .description('Exits with 1 if a target is missed, and with 2 if the run could not be made.')
  .argument('[measure...]', `of ${Object.keys(MEASURES).join(', ')} (default: all but the last)`)
  .option('--mini-python <path>', 'a Python that has mini-swe-agent', 'python3')
  .option('--harbor <path>', "Harbor's command", 'harbor')
  .exitOverride(({ exitCode }) => process.exit(exitCode === 0 ? 0 : 2))
  .parse();

runProgram(async (signal) => {
  const measures = (command.args.length > 0 ? command.args : ON_DOCKER).map((name) => {
    const measure = MEASURES[name];
    if (!measure) throw new Error(`There is no measure "${name}". See --help.`);
    return measure;
  });
  const rows: Row[] = [];
  for (const measure of measures) {
    for (const row of await measure({ ...command.opts<{ miniPython: string; harbor: string }>(), signal })) {
      console.error(`${row.what}: ${row.ours}${row.peer === undefined ? '' : `, peer ${row.peer}`}`);
      rows.push(row);
    }
  }
  console.log(`On ${machine()}.\n`);
  console.log(
    table(
      ['Measure', 'trialflow', 'Peer', 'Target', 'Met'],
      rows.map(({ what, ours, peer = '', target = '', met }) => [
        what,
        ours,
        peer,
        target,
        met === undefined ? '' : met ? 'yes' : '**no**',
      ]),
    ),
  );
  const profiles = rows.flatMap(({ cpu }) => cpu ?? []);
  if (profiles[0])
    console.log(
      `\n${table(
        ['CPU time (ms) of', ...Object.keys(profiles[0].ms)],
        profiles.map(({ per, ms }) => [per, ...Object.values(ms).map((value) => figure(value, 2))]),
      )}`,
    );
  return rows.some(({ met }) => met === false) ? 1 : 0;
});
