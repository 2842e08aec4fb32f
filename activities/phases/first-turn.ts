/** The first turn is sampled while the sandbox starts. The agent's phase then takes that answer for its own. */
import { z } from 'zod';
import { agentMsIn, type Deadlines } from '../../core/deadlines';
import { digestOf } from '../../core/digest';
import { TrialError } from '../../core/errors';
import { replySchema } from '../../core/trajectory';
import { withInputs } from '../../store/inputs';
import type { Pauses } from '../../store/pauses';
import { untilAborted } from '../../system/shared-work';
import { briefing } from '../agent/briefing';
import { callPolicy } from '../agent/call';
import { bashOpening } from '../agent/manner';
import { Cutoff } from '../agent/session';
import { toolOpening } from '../agent/tool';
import { tokensLeft, type Opening } from '../agent/turn';
import { policyFor } from '../policy/choose';
import type { Policy, PolicyAnswer } from '../policy/policy';
import type { TokenizerPlaces } from '../policy/tokens/load';
import type { PhaseContext } from './context';
import { agentsTask } from './sandboxes';

const NAME = 'agent';

export interface Sampling {
  pauses: Pauses;
  tokenizers: TokenizerPlaces;
}

const firstTurnSchema = z.object({
  asked: z.string(),
  wasRetried: z.boolean(),
  answer: z.union([
    z.object({ reply: replySchema, elapsedMs: z.number() }),
    z.object({ silentMs: z.number(), endpointAnswered: z.boolean() }),
    z.object({ outage: z.string() }),
    z.object({
      refused: z.enum(['too_long', 'over_budget', 'malformed_call']).optional(),
      said: z.string().optional(),
    }),
  ]),
});
type FirstTurn = z.output<typeof firstTurnSchema>;

const digestOfOpening = ({ messages, tools }: Opening): string => digestOf([messages, tools ?? null]);

async function sample(
  context: PhaseContext,
  limits: Deadlines,
  { pauses, tokenizers }: Sampling,
): Promise<FirstTurn | undefined> {
  const { store, pool, signal } = context;
  const spec = await withInputs(store, context.spec, context.inputs);
  const task = agentsTask({ ...context, spec });
  const opening =
    spec.agent.name === 'bash'
      ? bashOpening(briefing(task, 'bash'), spec, pool.agent_config)
      : await toolOpening(task, spec, pool, context);
  if (!opening) return undefined;
  const policy = await policyFor(spec, { keys: pool.policy_keys, tokenizers, store }, context);
  const toCutoffMs = (): number => limits.agent_cutoff_at - Date.now();
  const assertInTime = (): void => {
    if (toCutoffMs() < 100) throw new Cutoff();
  };
  let wasRetried = false;
  const keep = (answer: FirstTurn['answer']): FirstTurn => ({
    asked: digestOfOpening(opening),
    wasRetried,
    answer,
  });
  try {
    const answer = await callPolicy(
      policy,
      {
        ...opening,
        turn: 0,
        replies: [],
        maxTokens: tokensLeft([], spec.limits),
        mayHaveBeenSent: false,
        signal,
      },
      {
        ...{ context, pauses, labels: spec.labels },
        onHold: () => (wasRetried = true),
        whilePaused: assertInTime,
        timeLeftMs: (spentMs) => {
          assertInTime();
          return Math.min(agentMsIn(limits, 0) - spentMs, toCutoffMs());
        },
      },
    );
    if ('stop' in answer) return undefined;
    if (!('silentMs' in answer)) return keep(answer);
    assertInTime();
    return keep({ silentMs: answer.silentMs, endpointAnswered: await answer.endpointAnswers() });
  } catch (error) {
    if (error instanceof TrialError && error.kind === 'policy_server') return keep({ outage: error.message });
    throw error;
  }
}

/** For a built-in agent that starts from nothing. Any other's first request depends on what is in the sandbox. */
export function beginFirstTurn(context: PhaseContext, limits: Deadlines, sampling: Sampling): void {
  const { spec, runAhead } = context;
  // A move lists each turn that it drops, and would not know of this one.
  const isFirst = !spec.fork_of && !spec.checkpoints;
  if (isFirst && spec.policy && ['bash', 'tool'].includes(spec.agent.name))
    runAhead?.(NAME, (ahead) => sample(ahead, limits, sampling));
}

function asAnswer(answer: FirstTurn['answer']): PolicyAnswer {
  if ('outage' in answer) throw new TrialError('policy_server', answer.outage);
  if ('reply' in answer) return answer;
  return 'silentMs' in answer
    ? { silentMs: answer.silentMs, endpointAnswers: () => Promise.resolve(answer.endpointAnswered) }
    : { refused: answer.refused, said: answer.said };
}

/** `policy`, but with the answer to the first turn if that was begun ahead. A refusal stands too, or the turn would be drawn twice. */
export function withFirstTurn(policy: Policy, context: PhaseContext): Policy {
  // An endpoint that records replies may yet record a try that was given up.
  let doubtedTurn: number | undefined;
  return {
    tokenizerDigest: policy.tokenizerDigest?.bind(policy),
    async reply(request) {
      const isFirst = request.turn === 0 && context.taskStep === 0;
      if (isFirst) context.report({ turn: 0, doing: 'sampling' });
      const ahead = isFirst ? await untilAborted(context.takeAhead(NAME), request.signal) : undefined;
      const first = ahead && firstTurnSchema.safeParse(ahead.value).data;
      if (first !== undefined && first.asked === digestOfOpening(request)) {
        if (first.wasRetried) doubtedTurn = 1;
        return asAnswer(first.answer);
      }
      const isInDoubt = ahead !== undefined || request.turn === doubtedTurn;
      return policy.reply({ ...request, mayHaveBeenSent: request.mayHaveBeenSent || isInDoubt });
    },
  };
}
