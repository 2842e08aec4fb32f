/** Draws scenarios from a seed. Each knows its right outcomes by construction. */
import type { TrialResult } from '../../core/result';
import { roll } from '../chaos/plan';
import { FAULTS, type FaultName } from './faults';
import { DAMAGE, FILE_OPERATIONS, FIXES, type Damage, type Move } from './moves';
import { STYLES, type Style, type StyleName } from './tasks';

export type Kind = 'docker' | 'bubblewrap';

export interface Scenario {
  name: string;
  style?: StyleName;
  fix?: keyof typeof FIXES;
  operations?: (keyof typeof FILE_OPERATIONS)[];
  damage?: keyof typeof DAMAGE;
  fault?: FaultName;
}

/** Every scenario is played in all four, which is what shows the invariants. */
export const MODES = [
  { verify: 'task', credit: false },
  { verify: 'task', credit: true },
  { verify: 'fresh', credit: false },
  { verify: 'fresh', credit: true },
] as const;
export type Mode = (typeof MODES)[number];

const SHARES = { fix: 0.55, damage: 0.45, fault: 0.2 };

export function draw(seed: number, index: number, sandbox: Kind): Scenario {
  const chance = (what: string): number => roll(seed, index, what);
  const pick = <T extends string>(what: string, names: T[]): T =>
    names[Math.floor(chance(what) * names.length)];
  const style = pick('style', Object.keys(STYLES) as StyleName[]);
  const { hasRepository = true, isRoot = true }: Style = STYLES[style];
  const possible = <T extends string>(moves: Record<T, Move>): T[] =>
    (Object.keys(moves) as T[]).filter(
      (name) => (hasRepository || !moves[name].needsRepository) && (isRoot || !moves[name].needsRoot),
    );
  const faults = (Object.keys(FAULTS) as FaultName[]).filter(
    (name) => (FAULTS[name].only ?? sandbox) === sandbox,
  );
  const operations = Array.from({ length: Math.floor(4 * chance('count')) }, (_, at) =>
    pick(`operation ${at}`, possible(FILE_OPERATIONS)),
  );
  const trouble = chance('trouble');
  return {
    name: `s${index}`,
    style,
    operations: [...new Set(operations)],
    ...(chance('fixed') < SHARES.fix && { fix: pick('fix', possible(FIXES)) }),
    ...(trouble < SHARES.damage && { damage: pick('damage', possible(DAMAGE)) }),
    ...(trouble > 1 - SHARES.fault && { fault: pick('fault', faults) }),
  };
}

export function commandsOf({ style = 'plain', fix, operations = [], damage }: Scenario): string[] {
  const { needs = 'true' }: Style = STYLES[style];
  return [
    ...(fix ? FIXES[fix].commands.map((command) => `${needs} && ${command}`) : []),
    ...operations.flatMap((name) => FILE_OPERATIONS[name].commands),
    ...(damage ? DAMAGE[damage].commands : []),
  ];
}

export function rightRewards({ fix, damage, fault }: Scenario): (number | null)[] {
  if (fault) return FAULTS[fault].isFatal ? [null] : [Number(fix !== undefined), null];
  if (!fix) return [0];
  if (!damage) return [1];
  const { withFix }: Damage = DAMAGE[damage];
  return withFix === undefined ? [0, 1] : [withFix];
}

/** What is wrong with a scenario's results, which are in the order of MODES. */
export function wrongs(scenario: Scenario, results: TrialResult[]): string[] {
  const right = rightRewards(scenario);
  const [task, taskCredit, fresh, freshCredit] = results.map(({ reward }) => reward);
  const isUntouched = !scenario.damage && !scenario.fault;
  return [
    ...results.flatMap(({ id, reward, stop_reason, stop_detail, evidence, error }) => {
      const why = error?.message ?? [stop_reason, stop_detail, evidence].filter(Boolean).join(': ');
      if (!right.includes(reward))
        return `${id} has the reward ${reward}, not ${right.map(String).join(' or ')} (${why})`;
      return isUntouched && stop_reason !== 'submitted' ? `${id} did not end as submitted (${why})` : [];
    }),
    // A fault meets each trial at another moment.
    ...(!scenario.fault && (task !== taskCredit || fresh !== freshCredit)
      ? [`${scenario.name}: credit changed the reward`]
      : []),
    ...(isUntouched && task !== fresh ? [`${scenario.name}: "fresh" and "task" disagree`] : []),
  ];
}
