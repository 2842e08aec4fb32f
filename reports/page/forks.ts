/** The tree of forks around a trial. */
import { mean } from '../../core/scoreboard';
import type { Branch, Family, Relative } from '../data';
import { h, type Child } from './dom';
import { counted, decimal, outcomeOf, toneOf } from './format';
import { addressOf, readState } from './state';

const tone = ({ status, reward }: Relative): string =>
  status === 'deleted' || status === 'running' ? 'queue' : toneOf({ status, reward });

const addressFor = ({ id }: Relative): string => addressOf({ ...readState(), trial: id });

function named(trial: Relative, current: string): Child[] {
  const { id, is_shown, status } = trial;
  const isCurrent = is_shown && id === current;
  const name = isCurrent
    ? h('strong', { ariaCurrent: 'true' }, id)
    : is_shown
      ? h('a', { href: addressFor(trial) }, id)
      : h('span', '', id);
  const place = is_shown || status === 'deleted' ? '' : ', not in this report';
  return [h('span', `swatch ${tone(trial)}`), name, h('span', 'note', outcomeOf(trial) + place)];
}

function member(trial: Relative, current: string): HTMLElement {
  const title = `${trial.id}: ${outcomeOf(trial)}`;
  const look = { className: `square ${tone(trial)}${trial.id === current ? ' current' : ''}`, title };
  return trial.is_shown ? h('a', { ...look, ariaLabel: title, href: addressFor(trial) }) : h('span', look);
}

const item = (label: Child[], children: HTMLElement[]): HTMLElement =>
  h('li', '', h('div', 'kin', ...label), children.length > 0 && h('ul', '', ...children));

function trialItem(trial: Relative, current: string, from?: HTMLElement): HTMLElement {
  const branches = trial.branches.flatMap((branch) => branchItems(branch, current));
  return item([from, ...named(trial, current)], branches);
}

/** A group is one line. Under it stand the members that were forked in turn, and the open one. */
function branchItems({ turn, group, forks }: Branch, current: string): HTMLElement[] {
  const from = (): HTMLElement => h('span', 'tag', `turn ${turn}`);
  if (!group) return forks.map((fork) => trialItem(fork, current, from()));
  const worth =
    group.value === undefined
      ? `mean ${decimal(mean(forks.flatMap(({ reward }) => reward ?? [])))} of these`
      : `value ${decimal(group.value)}`;
  const label = [
    from(),
    h('span', '', `group ${group.id}`),
    h('span', 'group', ...forks.map((fork) => member(fork, current))),
    h('span', 'note', `${counted(forks.length, 'fork')}, ${worth}`),
  ];
  const spelt = forks.filter(({ id, branches }) => id === current || branches.length > 0);
  return [
    item(
      label,
      spelt.map((fork) => trialItem(fork, current)),
    ),
  ];
}

export const familyView = ({ root, is_partial }: Family, current: string): Child[] => [
  h('ul', 'family', trialItem(root, current)),
  is_partial && h('p', 'note', 'There are more forks than these. Open a trial to see those nearest to it.'),
];
