/** Checks rewards against outcomes that are known by construction. See docs/audit.md. */
import { Command, Option } from 'commander';
import setUp from '../../test/support/global-setup';
import tearDown from '../../test/support/global-teardown';
import { whyMissing } from '../../test/support/sandboxes';
import { runProgram, wholeNumber } from '../support/program';
import { audit } from './audit';
import { Rig } from './rig';
import { draw, MODES, type Kind } from './scenarios';

const { sandbox, seed, trials, only, atOnce } = new Command('npx tsx bench/rewards/main.ts')
  .description('Exits with 1 if a reward was wrong, and with 2 if the run could not be made.')
  .addOption(new Option('--sandbox <name>').choices(['docker', 'bubblewrap']).default('docker'))
  .option('--seed <n>', 'decides the scenarios', wholeNumber, 1)
  .option('--trials <n>', 'four for each scenario', wholeNumber, 100)
  .option('--only <names...>', 'play just these of them, such as s17')
  .option('--at-once <n>', 'scenarios at a time', wholeNumber, 3)
  .exitOverride(({ exitCode }) => process.exit(exitCode === 0 ? 0 : 2))
  .parse()
  .opts<{ sandbox: Kind; seed: number; trials: number; only?: string[]; atOnce: number }>();

runProgram(async (interrupted) => {
  const scenarios = Array.from({ length: Math.ceil(trials / MODES.length) }, (_, index) =>
    draw(seed, index, sandbox),
  );
  const startedAt = Date.now();
  await setUp();
  const rig = new Rig(sandbox, atOnce * MODES.length);
  try {
    if (whyMissing(sandbox)) throw new Error(whyMissing(sandbox));
    await rig.start();
    const report = await audit(
      rig,
      scenarios.filter(({ name }) => only?.includes(name) ?? true),
      atOnce,
      interrupted,
    );
    console.log(
      JSON.stringify(
        { sandbox, seed, seconds: Math.round((Date.now() - startedAt) / 1000), ...report },
        null,
        2,
      ),
    );
    return report.wrong.length > 0 ? 1 : 0;
  } finally {
    await rig.close();
    tearDown();
  }
});
