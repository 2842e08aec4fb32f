/** Injects faults into a real deployment and checks it from outside. See docs/chaos.md. */
import { Command, InvalidArgumentError, Option } from 'commander';
import { writeFileSync } from 'node:fs';
import { runProgram, wholeNumber } from '../support/program';
import { MIXES } from './load';
import { SHARES } from './plan';
import type { Image } from './release';
import { isClean, markdownOf } from './report';
import { runChaos, type ChaosOptions } from './run';

function imageFrom(text: string): Image {
  const [, repository, tag] = /^(.+\/[^:]+):([^/]+)$/.exec(text) ?? [];
  if (!repository || !tag) throw new InvalidArgumentError('It must be REGISTRY/NAME:TAG.');
  return { repository, tag };
}

const options = new Command('npx tsx bench/chaos/main.ts')
  .description('Exits with 1 if an invariant was violated, and with 2 if the run could not be made.')
  .addOption(
    new Option('--on <where>', 'hosts has several, and checkpoints; kubernetes runs under .ci/with-cluster')
      .choices(Object.keys(SHARES))
      .default('docker'),
  )
  .option('--seed <n>', 'decides the faults, their order and their lengths', wholeNumber, 1)
  .option('--faults <n>', 'how many to inject', wholeNumber, 100)
  .option('--kinds <list>', 'such as worker,trial-cancel (default: all)', (text) => text.split(','))
  .addOption(
    new Option('--agent <name>', 'only trials of this one (default: a mix)').choices(Object.keys(MIXES)),
  )
  .option('--gap-ms <n>', 'the mean time between faults', wholeNumber, 750)
  .option('--patience-sec <n>', 'the wait for the last trials, and again for free slots', wholeNumber, 90)
  .addOption(
    new Option('--without <protection>', 'switch one off in the worker, on Docker').choices([
      'journal',
      'command-ids',
      'reaper',
    ]),
  )
  .option(
    '--image <name>',
    "trialflow's, in the cluster's registry (default: built from this checkout)",
    imageFrom,
  )
  .option('--json <file>', 'also save the report here')
  .option('--evidence <dir>', "keep the processes' logs, the store and a timeline here")
  .exitOverride(({ exitCode }) => process.exit(exitCode === 0 ? 0 : 2))
  .parse()
  .opts<ChaosOptions & { json?: string }>();

runProgram(async (interrupted) => {
  const report = await runChaos(options, interrupted);
  console.log(markdownOf(report));
  if (options.json !== undefined) writeFileSync(options.json, `${JSON.stringify(report, null, 2)}\n`);
  return isClean(report) ? 0 : 1;
});
