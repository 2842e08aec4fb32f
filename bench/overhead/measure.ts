import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import type { CpuTimes } from './cpu';

export interface Row {
  what: string;
  ours: string;
  peer?: string;
  target?: string;
  met?: boolean;
  /** Where the CPU time went while it was measured. */
  cpu?: { per: string; ms: CpuTimes };
}

export interface Setting {
  /** A Python that has mini-swe-agent, and Harbor's command. */
  miniPython: string;
  harbor: string;
  signal: AbortSignal;
}

export type Measure = (setting: Setting) => Promise<Row[]>;

export function median(values: number[]): number {
  const sorted = values.toSorted((a, b) => a - b);
  return ((sorted[(sorted.length - 1) >> 1] ?? NaN) + (sorted[sorted.length >> 1] ?? NaN)) / 2;
}

export const figure = (value: number, digits = 3): string =>
  Number(value.toPrecision(digits)).toLocaleString('en');

export function against(
  what: string,
  unit: string,
  [ours, peer]: [number, number],
  target: { atMost: number } | { atLeast: number },
): Row {
  const ratio = ours / peer;
  return {
    what,
    ours: `${figure(ours)}${unit} (${Number(ratio.toPrecision(2))} ×)`,
    peer: `${figure(peer)}${unit}`,
    target: 'atMost' in target ? `≤ ${target.atMost} ×` : `≥ ${target.atLeast} ×`,
    met: 'atMost' in target ? ratio <= target.atMost : ratio >= target.atLeast,
  };
}

export const atMost = (what: string, unit: string, value: number, limit: number): Row => ({
  what,
  ours: `${figure(value)}${unit}`,
  target: `≤ ${limit}${unit}`,
  met: value <= limit,
});

/** A figure that has no target. */
export const noted = (what: string, ours: string): Row => ({ what, ours });

export async function inTempDir<T>(use: (dir: string) => Promise<T>): Promise<T> {
  const dir = mkdtempSync(join(tmpdir(), 'trialflow-bench-'));
  return use(dir).finally(() => rmSync(dir, { recursive: true }));
}
