/** Every entry of the audit's catalogue once, and a seeded slice that crosses them. */
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { audit } from '../../bench/rewards/audit';
import { FAULTS } from '../../bench/rewards/faults';
import { DAMAGE, FILE_OPERATIONS, FIXES } from '../../bench/rewards/moves';
import { Rig } from '../../bench/rewards/rig';
import { draw, MODES, rightRewards, wrongs, type Scenario } from '../../bench/rewards/scenarios';
import { STYLES } from '../../bench/rewards/tasks';
import { whyMissing } from '../support/sandboxes';
import { skipping } from '../support/skip';

const LONG_MS = 400_000;
const [TASK, , , FRESH_WITH_CREDIT] = MODES;
const each = (catalogue: object, scenario: (name) => object) =>
  Object.keys(catalogue).map((name) => [name, { name, ...scenario(name) } as Scenario] as const);

for (const sandbox of ['docker', 'bubblewrap'] as const) {
  const needsRoot =
    sandbox === 'bubblewrap' && process.getuid() !== 0 ? 'mounting a small disk needs root' : undefined;
  skipping(whyMissing(sandbox) ?? needsRoot).describe(sandbox, () => {
    const rig = new Rig(sandbox, 12);
    beforeAll(() => rig.start());
    afterAll(() => rig.close());

    const isRightIn = (mode) => async (_name, scenario) => {
      const { reward, stop_detail, error } = await rig.playIn(scenario, mode);
      expect(rightRewards(scenario).map((right) => ({ reward: right, stop_detail, error }))).toContainEqual({
        reward,
        stop_detail,
        error,
      });
    };
    const faults = (isHostWide) =>
      each(FAULTS, (fault) => ({ fault, fix: 'in-place' })).filter(
        ([name]) => (FAULTS[name].only ?? sandbox) === sandbox && FAULTS[name].isHostWide === isHostWide,
      );

    test.concurrent.each(faults(undefined))('the fault %s is never a 0', isRightIn(TASK));
    if (sandbox === 'docker') {
      test.concurrent.each(each(DAMAGE, (damage) => ({ damage })))('the damage %s scores 0', isRightIn(TASK));
      const bookkeeping = [
        ...each(STYLES, (style) => ({ style, fix: 'in-place' })),
        ...each(FIXES, (fix) => ({ fix })),
        ['every file operation', { name: 'all', fix: 'in-place', operations: Object.keys(FILE_OPERATIONS) }],
      ];
      test.concurrent.each(bookkeeping)(
        '%s scores 1 in a fresh sandbox, with credit',
        isRightIn(FRESH_WITH_CREDIT),
      );
    }

    test(
      'a fault of the whole host is never a 0',
      async () => {
        const before = rig.struck;
        for (const fault of faults(true)) await isRightIn(TASK)(...fault);
        expect(rig.struck - before).toBe(2);
      },
      LONG_MS,
    );

    test(
      'a seeded slice has no wrong reward',
      async () => {
        const scenarios = Array.from({ length: 8 }, (_, index) => draw(0, index, sandbox));
        expect(await audit(rig, scenarios, 2)).toMatchObject({ trials: 32, wrong: [] });
      },
      LONG_MS,
    );
  });
}

test('the audit reports a wrong reward, and each broken invariant', () => {
  const results = (...rewards) =>
    rewards.map((reward, id) => ({ id, reward, stop_reason: 'submitted' }) as never);
  expect(wrongs({ name: 's', fix: 'link' }, results(1, 1, 1, 1))).toEqual([]);
  expect(wrongs({ name: 's', damage: 'dev-null' }, results(null, null, 0, 0))).toHaveLength(2);
  expect(wrongs({ name: 's', fix: 'link', damage: 'dev-null' }, results(0, 1, 0, 0))).toEqual([
    's: credit changed the reward',
  ]);
  expect(wrongs({ name: 's', fix: 'link' }, results(1, 1, 0, 0))).toContain('s: "fresh" and "task" disagree');
});
