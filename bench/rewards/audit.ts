import pLimit from 'p-limit';
import { causeOf, groupBy } from '../../core/scoreboard';
import type { TrialResult } from '../../core/result';
import { FAULTS } from './faults';
import type { Rig } from './rig';
import { wrongs, type Scenario } from './scenarios';

export interface Audit {
  trials: number;
  /** By reward and cause. */
  outcomes: Record<string, number>;
  faults_struck: number;
  wrong: { scenario: Scenario; findings: string[] }[];
}

/** Plays `atOnce` scenarios at a time, until `stop` aborts. */
export async function audit(
  rig: Rig,
  scenarios: Scenario[],
  atOnce: number,
  stop?: AbortSignal,
): Promise<Audit> {
  const [limit, all, wrong] = [pLimit(atOnce), [] as TrialResult[], [] as Audit['wrong']];
  const play = async (scenario: Scenario): Promise<void> => {
    if (stop?.aborted) return;
    const results = await rig.play(scenario);
    all.push(...results);
    const findings = wrongs(scenario, results);
    if (findings.length > 0) wrong.push({ scenario, findings });
    if (findings.length > 0) console.error(JSON.stringify(scenario), findings);
  };
  // A fault of the whole host comes last, among scenarios that expect one.
  for (const isLast of [false, true]) {
    const due = scenarios.filter(({ fault }) => (FAULTS[fault]?.isHostWide ?? false) === isLast);
    await Promise.all(due.map((scenario) => limit(play, scenario)));
  }
  const alike = [...groupBy(all, (result) => `${result.reward} ${causeOf(result)}`)];
  const outcomes = Object.fromEntries(alike.map(([outcome, results]) => [outcome, results.length]).sort());
  return { trials: all.length, outcomes, faults_struck: rig.struck, wrong };
}
