import { clip } from '../../core/errors';
import { machine, table } from '../support/program';
import { checksOn, COUNTED_APART, VIOLATIONS, type Finding } from './check';
import { MIXES, type Observed } from './load';
import { SHARES, type Kind, type On } from './plan';

const LISTED_FINDINGS = 20;

type Counts = Record<string, number>;

export interface Report {
  on: On;
  seed: number;
  without: string | null;
  machine: string;
  seconds: number;
  faults: Counts;
  trials: Counts;
  trials_by_driver: Counts;
  scored_by_driver: Counts;
  /** Scored trials that had a step or a model call retried. */
  scored_after_retries: number;
  failed_starts: string[];
  violations: Counts;
  counted_apart: Counts;
  /** Those of the workload's own, by their titles. */
  figures: Counts;
  findings: Finding[];
}

const tally = (names: string[], items: string[]): Counts =>
  Object.fromEntries(names.map((name) => [name, items.filter((item) => item === name).length]));

const byDriver = (trials: Observed[]): Counts =>
  tally(
    Object.keys(MIXES),
    trials.map(({ driver }) => driver),
  );

const sum = (counts: Counts): number => Object.values(counts).reduce((total, count) => total + count, 0);

export const isClean = (report: Report): boolean => sum(report.violations) === 0;

function outcomeOf({ result, hit, onKilledNode }: Observed): string {
  const status = result?.status ?? 'no result';
  const cause = hit ?? (onKilledNode && 'node-kill');
  return cause ? `${status}, after ${cause}` : status;
}

export function reportOf(
  { on, seed, without }: { on: On; seed: number; without?: string },
  run: {
    seconds: number;
    landed: Kind[];
    trials: Observed[];
    failedStarts: string[];
    findings: Finding[];
    figures: Counts;
  },
): Report {
  const outcomes = run.trials.map(outcomeOf);
  const found = run.findings.map(({ what }) => what);
  const scored = run.trials.filter(({ result }) => result?.status === 'scored');
  const retried = scored.filter(({ result }) => result?.retries.length);
  return {
    on,
    seed,
    without: without ?? null,
    machine: machine(),
    seconds: run.seconds,
    faults: tally(Object.keys(SHARES[on]), run.landed),
    trials: tally([...new Set(outcomes)].sort(), outcomes),
    trials_by_driver: byDriver(run.trials),
    scored_by_driver: byDriver(scored),
    scored_after_retries: retried.length,
    failed_starts: run.failedStarts,
    violations: tally(checksOn(on, VIOLATIONS), found),
    counted_apart: tally(checksOn(on, COUNTED_APART), found),
    figures: run.figures,
    findings: run.findings,
  };
}

export function markdownOf(report: Report): string {
  const rows = (counts: Counts, titles: Record<string, string> = {}): (string | number)[][] =>
    Object.entries(counts).map(([name, count]) => [titles[name] ?? name, count]);
  const listed = report.findings
    .filter(({ what }) => what in VIOLATIONS)
    .slice(0, LISTED_FINDINGS)
    .map(({ what, trial, detail }) => `- ${what}${trial ? `, ${trial}` : ''}: ${clip(detail, 400)}`);
  const without = report.without === null ? '' : `, without ${report.without}`;
  return [
    `Seed ${report.seed}${without}: ${sum(report.faults)} faults and ${sum(report.trials)} trials in ${report.seconds} s, on ${report.machine}. ` +
      `${report.scored_after_retries} scored trials had retries.`,
    table(['Must be 0', 'Count'], rows(report.violations, VIOLATIONS)),
    table(['Counted apart', 'Count'], rows(report.counted_apart, COUNTED_APART)),
    ...(Object.keys(report.figures).length > 0 ? [table(['Figure', 'Value'], rows(report.figures))] : []),
    table(['Fault', 'Count'], rows(report.faults)),
    table(
      ['Driver', 'Trials', 'Scored'],
      Object.entries(report.trials_by_driver).map(([driver, count]) => [
        driver,
        count,
        report.scored_by_driver[driver] ?? 0,
      ]),
    ),
    table(['Outcome', 'Trials'], rows(report.trials)),
    ...(listed.length > 0 ? [listed.join('\n')] : []),
  ].join('\n\n');
}
