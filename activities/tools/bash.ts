/** The bash tool as a policy sees it, in both agents. */
import type { CommandRun } from '../../core/trajectory';

export const BASH_TOOL = {
  type: 'function',
  function: {
    name: 'bash',
    description: 'Runs a command in a new bash shell, and returns its exit code and output.',
    parameters: {
      type: 'object',
      properties: { command: { type: 'string', description: 'Bash source. It may span several lines.' } },
      required: ['command'],
    },
  },
};

export const TIMED_OUT = 'The command timed out and was killed, with every process that it started.';
export const OUT_OF_MEMORY = 'The sandbox ran out of memory (OOM), and the kernel killed a process.';

export function observation({ output, returncode, timed_out, out_of_memory }: CommandRun): string {
  const lines = [timed_out ? TIMED_OUT : `Exit code: ${returncode}`];
  if (out_of_memory) lines.push(OUT_OF_MEMORY);
  lines.push(output === '' ? '(no output)' : output);
  return lines.join('\n');
}
