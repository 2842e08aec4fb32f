/** A shell's sandbox has no slot. It is named after the process that holds it, so nothing else need record that. */
import { sha256 } from '../../../core/digest';
import { stampOf } from '../../../system/processes';

// No trial's id starts like this.
const SHELL_ID = /^_shell-(\d+)-/;

/** Stands for a trial's id. A process that has ended, or a later one with its number, gives another. */
export const shellIdOf = (pid: number): string =>
  `_shell-${pid}-${sha256(stampOf(pid).started).slice(0, 12)}`;

/** Undefined for the sandbox of a trial. */
export function shellState(id: string): 'open' | 'abandoned' | undefined {
  const pid = SHELL_ID.exec(id)?.[1];
  if (pid === undefined) return undefined;
  return shellIdOf(Number(pid)) === id ? 'open' : 'abandoned';
}
