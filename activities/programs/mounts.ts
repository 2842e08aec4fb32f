import type { HeldProgram } from '../../core/program';
import type { Mount } from '../sandbox/sandbox';

const TARGETS = { node: '/.trialflow-relay', dir: '/.trialflow-agent' };

export const mountsOf = ({ node, dir }: HeldProgram): Mount[] => [
  { source: node, target: TARGETS.node },
  ...(dir === undefined ? [] : [{ source: dir, target: TARGETS.dir }]),
];

/** The program, with its folders as a sandbox of this kind has them. */
export const asMounted = (program: HeldProgram, sandbox: string): HeldProgram =>
  sandbox === 'local' ? program : { ...program, node: TARGETS.node, dir: program.dir && TARGETS.dir };
