/** What a fork takes from its parent's request, and what it may not change. */
import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { listTurns, overviewOf, pointsUpTo, type Line, type Point } from './checkpoints';
import { InputError } from './errors';
import { taskNamed } from './names';
import { selectedTools, type ForkOf, type TrialSpec } from './request';

/** Stands for a secret in a stored request. */
export const REMOVED = '[removed]';

const objectSchema = z.record(z.string(), z.unknown());

/** Fields that are given as undefined are not given. */
const fieldsOf = (value: unknown): Record<string, unknown> =>
  Object.fromEntries(
    Object.entries(objectSchema.safeParse(value).data ?? {}).filter(([, each]) => each !== undefined),
  );

/** Anything but an object stays, for the schema to refuse. */
const over = (inherited: unknown, given: unknown): unknown =>
  given === undefined || !objectSchema.safeParse(given).success
    ? (given ?? inherited)
    : { ...fieldsOf(inherited), ...fieldsOf(given) };

/** A policy that names an endpoint stands alone, since nothing of the parent's need hold for another model. */
function policyOver(inherited: unknown, given: unknown): unknown {
  const own = fieldsOf(given);
  if ('base_url' in own) return given;
  const sampling = over(fieldsOf(inherited).sampling, own.sampling);
  return over(inherited, own.sampling === undefined ? given : { ...own, sampling });
}

/** The request, with what it leaves out taken from `parent`. What is asked of one trial only, such as labels and credit, is not. */
export function withInherited(request: unknown, parent: TrialSpec): Record<string, unknown> {
  const { checkpoints, fork_of, credit, labels, priority, ...inherited } = parent;
  const { client_timeout_sec, ...limits } = parent.limits;
  const given = fieldsOf(request);
  const whole = {
    ...inherited,
    ...given,
    agent: over(parent.agent, given.agent),
    policy: policyOver(parent.policy, given.policy),
    limits: over(limits, given.limits),
    guards: over(parent.guards, given.guards),
  };
  for (const [field, values] of Object.entries({
    env: whole.env,
    'policy.sampling': fieldsOf(whole.policy).sampling,
  }))
    if (JSON.stringify(values ?? null).includes(`:"${REMOVED}"`))
      throw new InputError(
        `The parent's ${field} held a secret, which is not stored. Give the fork its own ${field}.`,
      );
  return fieldsOf(whole);
}

/** The inherited turns were played under these. */
const settled = (spec: TrialSpec): Record<string, unknown> => ({
  'agent.name': spec.agent.name,
  'agent.actions': spec.agent.actions,
  'agent.max_parallel_calls': spec.agent.max_parallel_calls,
  'agent.login_shell': spec.agent.login_shell ?? true,
  instruction: spec.instruction,
  system_prompt: spec.system_prompt,
  tool_selection: selectedTools(spec),
  'guards.prune_git_future': spec.guards.prune_git_future,
});

/** The inherited tokens were sampled under these. */
const settledByTokens = ({ policy }: TrialSpec): Record<string, unknown> => ({
  'policy.api, between "chat" and token-in, token-out': (policy?.api ?? 'chat') === 'chat',
  'policy.routed_experts': policy?.routed_experts,
});

/** The points that a fork inherits. Throws an InputError if it cannot go on from them as its parent would have. */
export function inheritedPoints(spec: TrialSpec, fork: ForkOf, parent: TrialSpec, line: Line): Point[] {
  const points = pointsUpTo(fork.trial, line.points, fork.turn);
  const { state, why = '' } = points.at(-1) ?? {};
  if (state === 'inexact' && !fork.allow_inexact)
    throw new InputError(
      `The checkpoint of "${fork.trial}" at turn ${fork.turn} is not exact: ${why}. Set fork_of.allow_inexact to do ` +
        `without that, or take an exact turn: ${listTurns(overviewOf(line).exact) || 'it has none'}.`,
    );

  const names = [parent.task, taskNamed(line.ground?.task.sha256 ?? '')];
  const [ours, theirs] = [spec, parent].map((each): Record<string, unknown> => ({
    task: names.includes(each.task),
    ...settled(each),
    ...(fork.turn > 0 && settledByTokens(each)),
  }));
  const changed = Object.keys({ ...ours }).find(
    (field) => !isDeepStrictEqual(ours?.[field], theirs?.[field]),
  );
  if (changed !== undefined)
    throw new InputError(`A fork cannot change ${changed}. Leave it out, or give what "${fork.trial}" had.`);
  const { max_turns = Infinity, max_user_turns = Infinity } = spec.agent;
  const spent =
    max_turns <= fork.turn ? 'max_turns' : max_user_turns < fork.turn ? 'max_user_turns' : undefined;
  if (spent)
    throw new InputError(
      `agent.${spent} counts the ${fork.turn} inherited turns, and leaves the fork none. Raise it.`,
    );
  return points;
}
