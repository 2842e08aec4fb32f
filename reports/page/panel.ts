/** The side panel with one trial, and the keys that both pages have. */
import { groupOf } from '../../core/scoreboard';
import type { TrialDetail, TrialRow } from '../data';
import { h, redraw, type Child } from './dom';
import { go, readState } from './state';
import { trialBody, trialHeader } from './trial';

export class Panel {
  private readonly header = h('div', '');
  private readonly body = h('div', { className: 'body', tabIndex: -1 });
  readonly element = h('aside', { hidden: true, tabIndex: -1, ariaLabel: 'Trial' }, this.header, this.body);
  /** The listed trials, which the arrow keys step through. */
  order: { id: string }[] = [];
  private shown = '';
  private opener: Element | null = null;

  constructor(private readonly search: HTMLInputElement) {
    addEventListener('keydown', (event) => this.press(event));
  }

  /** `rows` may hold the others of its group. */
  show(detail: TrialDetail, rows: TrialRow[], ...actions: Child[]): void {
    const { result } = detail;
    const group = rows.filter((other) => groupOf(other) === groupOf(result));
    this.put(
      result.id,
      trialHeader(result, group, (by) => this.step(by), actions),
      trialBody(detail),
    );
  }

  /** In place of a trial that is loading, or cannot be had. */
  say(id: string, text: string): void {
    const close = h('button', { ariaLabel: 'Close (Esc)', onclick: () => go({ trial: '' }) }, '✕');
    this.put(`${id} `, h('header', '', h('div', 'title', h('h2', '', id), close)), [h('p', 'empty', text)]);
  }

  hide(): void {
    if (!this.element.hidden && this.opener instanceof HTMLElement)
      this.opener.focus({ preventScroll: true });
    [this.element.hidden, this.shown] = [true, ''];
    this.mark();
  }

  private put(key: string, header: HTMLElement, body: Child[]): void {
    if (this.element.hidden) this.opener = document.activeElement;
    if (key !== this.shown) this.body.replaceChildren();
    redraw(this.header, header);
    redraw(this.body, ...body);
    this.element.hidden = false;
    if (key !== this.shown) this.body.focus();
    this.shown = key;
    this.mark();
  }

  private mark(): void {
    for (const element of document.querySelectorAll<HTMLElement>('[data-trial]'))
      element.classList.toggle('current', element.dataset.trial === this.shown);
  }

  private step(by: number): void {
    const { trial } = readState();
    const next = this.order[this.order.findIndex(({ id }) => id === trial) + by];
    if (next) go({ trial: next.id }, 'replace');
  }

  private press(event: KeyboardEvent): void {
    if (event.target instanceof HTMLInputElement || event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === 'Escape' && !this.element.hidden) go({ trial: '' });
    else if (event.key === '/') this.search.focus();
    else if (event.key === 'ArrowRight' || event.key === 'j') this.step(1);
    else if (event.key === 'ArrowLeft' || event.key === 'k') this.step(-1);
    else return;
    event.preventDefault();
  }
}
