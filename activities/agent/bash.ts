import type { AgentConfig } from '../../core/agent-config';
import type { TrialSpec } from '../../core/request';
import type { StopReason } from '../../core/result';
import type { Message } from '../../core/trajectory';
import type { Policy } from '../policy/policy';
import type { Action } from './actions';
import { Manner } from './manner';
import type { Session } from './session';
import { answerTo, nextReply } from './turn';

/** Runs a reply's commands in order. Null if one of them submits. */
async function act(session: Session, actions: Action[], manner: Manner): Promise<Message[] | null> {
  const answers: Message[] = [];
  for (const [index, action] of actions.entries()) {
    if ('mistake' in action) {
      answers.push(answerTo(action, action.mistake));
      continue;
    }
    const run = await session.run(String(index), action.command, manner.optionsFor(action.command));
    if (manner.submits(run)) return null;
    answers.push(answerTo(action, manner.observation(run)));
  }
  return answers;
}

/** One tool, bash. The conversation only ever grows, and keeps every reply as it came. */
export async function bashAgent(
  session: Session,
  policy: Policy,
  instruction: string,
  spec: TrialSpec,
  config: AgentConfig | undefined,
): Promise<StopReason> {
  const manner = new Manner(session, instruction, spec, config);
  const { messages, tools } = manner.opening;
  let mistakesInARow = 0;

  await manner.assertCwdExists();
  await session.open(messages);
  for (; session.turn < manner.limits.max_turns; session.turn++) {
    const reply = await nextReply(session, policy, spec, tools);
    const actions = manner.actions(reply);
    const answers = await act(session, actions, manner);
    if (spec.credit) await session.captures.snapshot(session.turn);
    if (!answers) return 'submitted';

    mistakesInARow = actions.some((action) => 'command' in action) ? 0 : mistakesInARow + 1;
    if (mistakesInARow >= manner.maxFormatErrors) return 'format_errors';
    await session.say(answers);
  }
  // Throws if it was the clock that ended the last command.
  session.timeLeftMs();
  return 'max_turns';
}
