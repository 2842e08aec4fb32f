/** A trial's sandboxes, by their roles. */
import type { Sandbox } from '../sandbox/sandbox';
import { guarded } from '../task/guards';
import { loadTaskStep, type Task } from '../task/task';
import type { PhaseContext } from './context';

/** The sandbox that the agent works in. */
export const MAIN = 'main';

export function mainSandbox(context: PhaseContext): Promise<Sandbox> {
  return context.provider.open({ trialId: context.trialId, role: MAIN });
}

/** Begins the role of each sandbox of a canary. Those stand beside the work's, which may have to be verified again. */
export const CANARY = 'canary';

/** Begins the role of each sandbox in a slot that the trial has borrowed. The number says which. */
export const SPARE = 'spare';

/** The sandboxes that take one another's place have the same. */
export const placeOf = (role: string): string =>
  new RegExp(`^(${CANARY}|${SPARE}\\d+)`).exec(role)?.[0] ?? '';

/** Whether the sandbox `role` is the agent's, or a canary's stand-in for it. */
export const isLikeAgents = ({ spec }: Pick<PhaseContext, 'spec'>, role: string): boolean =>
  role === MAIN || (spec.verify === 'task' && role.startsWith(CANARY));

/** Destroys the trial's other sandboxes, so that they do not share its one slot with `role`. */
export async function makeWayFor(
  context: PhaseContext,
  role: string,
  isKept: (other: string) => boolean = () => false,
): Promise<void> {
  const { provider } = context;
  for (const ref of await provider.list(context.trialId)) {
    context.assertCurrent();
    const isInTheWay = ref.role !== role && placeOf(ref.role) === placeOf(role);
    if (isInTheWay && !isKept(ref.role)) await provider.destroy(ref);
  }
}

/** The task's current step, as the sandbox `role` is to have it. */
export function taskIn(context: Pick<PhaseContext, 'task_dir' | 'taskStep' | 'spec'>, role: string): Task {
  const task = loadTaskStep(context.task_dir, context.taskStep);
  const { guards, verify } = context.spec;
  // Credit compares like with like, so its sandboxes have the network that the final verdict had.
  return role === MAIN || verify === 'task' ? guarded(task, guards) : task;
}

/** The same for the agent, with the request's own instruction. */
export function agentsTask(context: Pick<PhaseContext, 'task_dir' | 'taskStep' | 'spec'>): Task {
  const task = taskIn(context, MAIN);
  return { ...task, instruction: context.spec.instruction ?? task.instruction };
}

/** For taking the sandbox `role` through one of the task's steps, with commands that no other step has. */
export const atStep = (context: PhaseContext, role: string, taskStep: number): PhaseContext => ({
  ...context,
  taskStep,
  commandId: (label) => context.commandId(`${role} ${taskStep} ${label}`),
});
