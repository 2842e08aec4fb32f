import { h, type Child } from '../dom';
import { addressOf, readState, type State } from '../state';

export const link = (change: Partial<State>, ...children: Child[]): HTMLElement =>
  h('a', { href: addressOf({ ...readState(), ...change }) }, ...children);

export const panel = (id: string, title: string, ...children: Child[]): HTMLElement =>
  h('section', { className: 'panel', id }, h('h2', '', title), ...children);

export const empty = (text: string): HTMLElement => h('p', 'empty', text);

/** Asks, then sends a request, and shows what came of it. */
export type Act = (question: string, method: string, path: string, body?: object) => void;

/** The label says what it acts on, so that a redrawn row never keeps another's button. */
export const cancelButton = (id: string, act: Act): HTMLElement =>
  h(
    'button',
    { ariaLabel: `Cancel ${id}`, onclick: () => act(`Cancel ${id}?`, 'DELETE', `v1/trials/${id}`) },
    'Cancel',
  );
