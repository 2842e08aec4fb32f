/** A trial's turns and its diff, with the credited block marked in both. */
import type { CreditBlock } from '../../core/result';
import type { Action, FileDiff, TrialDetail, TurnDetail } from '../data';
import { h, type Child } from './dom';
import { counted, duration, signed } from './format';

const FOLD_AFTER_LINES = 14;

export function folded(summary: Child, body: Child, open = false): HTMLElement {
  return h('details', { open }, h('summary', '', summary), body);
}

/** Long text shows its start, and the rest on request. */
export function excerpt(text: string, className: string): Child {
  if (text.trim() === '') return null;
  const whole = text.trimEnd();
  const lines = whole.split('\n');
  const start = lines
    .slice(0, FOLD_AFTER_LINES - 4)
    .join('\n')
    .slice(0, 1500);
  if (lines.length <= FOLD_AFTER_LINES && whole.length <= 2000) return h('pre', className, whole);
  const more = h(
    'button',
    { className: 'link more', onclick: () => element.replaceChildren(whole) },
    `Show all (${counted(lines.length, 'line')})`,
  );
  const element = h('pre', className, start, more);
  return element;
}

function action({ input, is_command, output, problem, seconds }: Action): HTMLElement {
  const facts = h('span', 'facts', problem && h('span', 'problem', problem), duration(seconds));
  return h(
    'div',
    'action',
    h('div', 'input', excerpt(input, is_command ? 'command' : 'call') ?? h('pre', ''), facts),
    excerpt(output, 'output'),
  );
}

const creditTag = ({ delta }: CreditBlock): HTMLElement =>
  h('span', 'tag credit', delta === null ? 'selected for credit' : `credited block ${signed(delta)}`);

export const turnId = (turn: number): string => `turn-${turn}`;

function checkpointTag(turn: number, checkpoints: TrialDetail['checkpoints']): Child {
  if (!checkpoints?.turns.includes(turn)) return null;
  return checkpoints.exact.includes(turn)
    ? h('span', { className: 'tag checkpoint', title: 'Taken before this turn' }, 'checkpoint')
    : h('span', { className: 'tag', title: 'It lacks a process that was running' }, 'inexact checkpoint');
}

export function turnView(
  turn: TurnDetail,
  credited: CreditBlock | undefined,
  { fork_of, checkpoints }: Pick<TrialDetail, 'fork_of' | 'checkpoints'>,
): Child[] {
  const isInherited = !!fork_of && turn.turn < fork_of.turn;
  const isCredited = !!credited && credited.start_step <= turn.turn && turn.turn <= credited.end_step;
  const prompt = turn.prompt.map(({ role, text }) =>
    folded(role === 'system' ? 'System prompt' : 'Instruction', excerpt(text, 'prose'), role !== 'system'),
  );
  if (turn.model_seconds === null && turn.actions.length === 0) return prompt;
  const heading = h(
    'h4',
    '',
    `Turn ${turn.turn}`,
    turn.sequence && h('span', 'tag', turn.sequence),
    isInherited && h('span', 'tag', fork_of.train_prefix ? 'inherited, trained' : 'inherited'),
    checkpointTag(turn.turn, checkpoints),
    isCredited && creditTag(credited),
    ...turn.changed
      .slice(0, 5)
      .map((path) => h('span', { className: 'tag', title: 'Changed in this turn' }, `± ${path}`)),
    turn.changed.length > 5 && h('span', 'tag', 'and more'),
    !!turn.model_seconds && h('span', 'facts', `model ${duration(turn.model_seconds)}`),
  );
  const body = [
    turn.reasoning && folded('Reasoning', excerpt(turn.reasoning, 'prose')),
    excerpt(turn.reply, 'prose'),
    ...turn.actions.map(action),
    excerpt(turn.correction, 'correction'),
  ];
  return [
    ...prompt,
    h(
      'div',
      {
        className: `turn${isCredited ? ' credited' : ''}${isInherited ? ' inherited' : ''}`,
        id: turnId(turn.turn),
      },
      heading,
      ...body,
    ),
  ];
}

const LINE_CLASSES: Record<string, string> = { '+': 'added', '-': 'removed', '@': 'hunk' };

export function fileView(
  { path, added, removed, hunks }: FileDiff,
  credited: CreditBlock | undefined,
  open: boolean,
): HTMLElement {
  const isCredited = !!credited?.paths.includes(path);
  const counts = h('span', 'facts', h('span', 'plus', `+${added}`), h('span', 'minus', `−${removed}`));
  const body = h('pre', 'diff');
  const element = folded(
    h('span', 'file-name', h('code', '', path), credited && isCredited && creditTag(credited), counts),
    body,
    open || isCredited,
  );
  element.className = `file${isCredited ? ' credited' : ''}`;
  // A closed file has no lines yet. The event also comes for one that starts open.
  const draw = (): void => {
    for (const line of hunks.split('\n'))
      body.append(h('span', LINE_CLASSES[line.charAt(0)] ?? '', `${line}\n`));
  };
  element.addEventListener('toggle', draw, { once: true });
  return element;
}
