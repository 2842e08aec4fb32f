/** The dashboard's script. It draws the state in the address, and again every few seconds. */
import type { TrialDetail, TrialRow } from '../../data';
import { fill, h, redraw } from '../dom';
import { Panel } from '../panel';
import { go, readState } from '../state';
import { api, ApiError, hasToken, logIn } from './api';
import { PAGES } from './pages';
import { cancelButton, empty, link, type Act } from './parts';

const RETRY_MS = 2000;
const LIVE_TRIAL_MS = 2000;

/** Does `work` now, and again after the pause that it gives. A new start makes what is under way stale. */
class Poller {
  private round = 0;

  start(work: (isStale: () => boolean) => Promise<number | undefined>): void {
    const round = ++this.round;
    const isStale = (): boolean => round !== this.round;
    const look = async (): Promise<void> => {
      const pauseMs = isStale() ? undefined : document.hidden ? RETRY_MS : await work(isStale);
      if (pauseMs !== undefined) setTimeout(() => void look(), pauseMs);
    };
    void look();
  }
}

class Dashboard {
  private readonly filter = h('input', {
    type: 'search',
    placeholder: 'key=value, run:NAME or a task ( / )',
    ariaLabel: 'Filter',
  });
  private readonly tabs = h('nav', 'tabs');
  private readonly banner = h('p', { className: 'banner', role: 'alert', hidden: true });
  private readonly content = h('div', 'pages');
  private readonly panel = new Panel(this.filter);
  private readonly pollers = { page: new Poller(), trial: new Poller() };
  private drawn = '';

  constructor(main: Element) {
    const onsubmit = (event: Event): void => {
      event.preventDefault();
      go({ filter: this.filter.value.trim(), trial: '' });
    };
    const header = h('header', '', h('h1', '', 'trialflow'), this.tabs, h('form', { onsubmit }, this.filter));
    fill(main, header, this.banner, this.content, this.panel.element);
    addEventListener('hashchange', () => this.draw());
  }

  draw(): void {
    const { trial, ...rest } = readState();
    const page = Object.hasOwn(PAGES, rest.page) ? PAGES[rest.page] : undefined;
    const tabs = Object.entries(PAGES).map(([name, { title }]) => {
      const tab = link(
        { page: name, trial: '', group: '', search: '', cause: '', show: '', sort: '' },
        title,
      );
      return title !== undefined && Object.assign(tab, { ariaCurrent: String(name === rest.page) });
    });
    redraw(this.tabs, ...tabs);
    document.title = `${trial || (page?.title ?? rest.group)} · trialflow`;
    this.drawTrial(trial);
    if (this.drawn === JSON.stringify(rest)) return;
    const isAnother = this.content.dataset.page !== rest.page;
    [this.drawn, this.filter.value, this.content.dataset.page] = [
      JSON.stringify(rest),
      rest.filter,
      rest.page,
    ];
    if (isAnother) fill(this.content, empty(page ? 'Loading…' : 'There is no such page.'));
    let hasDrawn = false;
    this.pollers.page.start(async (isStale) => {
      try {
        const { elements = [], order = [] } = (await page?.load({ ...rest, trial: '' }, this.act)) ?? {};
        if (isStale() || !page) return undefined;
        redraw(this.content, ...elements);
        [this.panel.order, this.banner.hidden, hasDrawn] = [order, true, true];
        return page.everyMs;
      } catch (error) {
        if (isStale()) return undefined;
        if (error instanceof ApiError && error.status === 401) return this.askForToken();
        this.warn(`${(error as Error).message} Trying again…`);
        if (!hasDrawn) fill(this.content);
        return RETRY_MS;
      }
    });
  }

  private readonly act: Act = (question, method, path, body) => {
    if (!confirm(question)) return;
    api(path, method, body).then(
      () => this.reload(),
      (error: unknown) => alert((error as Error).message),
    );
  };

  private reload(): void {
    this.drawn = '';
    this.draw();
  }

  private warn(text: string): void {
    [this.banner.textContent, this.banner.hidden] = [text, false];
  }

  private askForToken(): undefined {
    const token = h('input', {
      type: 'password',
      ariaLabel: 'Token',
      autocomplete: 'current-password',
      required: true,
    });
    const onsubmit = (event: Event): void => {
      event.preventDefault();
      logIn(token.value.trim());
      this.reload();
    };
    const note = h(
      'p',
      'note',
      hasToken()
        ? 'That token was refused.'
        : "Give this gateway's TRIALFLOW_TOKEN. It is kept until the tab closes.",
    );
    fill(
      this.content,
      h(
        'form',
        { className: 'panel login', onsubmit },
        h('h2', '', 'Log in'),
        note,
        token,
        h('button', '', 'Log in'),
      ),
    );
    this.banner.hidden = true;
    this.panel.hide();
    token.focus();
  }

  private drawTrial(id: string): void {
    const { panel } = this;
    if (id === '') panel.hide();
    else panel.say(id, 'Loading…');
    let hasDrawn = false;
    this.pollers.trial.start(async (isStale) => {
      if (id === '') return undefined;
      try {
        const { detail, group, temporal_url } = await api<{
          detail: TrialDetail;
          group: TrialRow[];
          temporal_url?: string;
        }>(`ui/api/trials/${encodeURIComponent(id)}`);
        if (isStale()) return undefined;
        const isLive = !('finished_at' in detail.result);
        panel.show(
          detail,
          group,
          detail.result.group !== null &&
            link({ page: 'group', group: detail.result.group, trial: '' }, 'Side by side'),
          temporal_url !== undefined &&
            h('a', { href: temporal_url, target: '_blank', rel: 'noreferrer' }, 'Temporal'),
          isLive && cancelButton(id, this.act),
        );
        hasDrawn = true;
        return isLive ? LIVE_TRIAL_MS : undefined;
      } catch (error) {
        if (isStale() || (error instanceof ApiError && error.status === 401)) return undefined;
        if (!hasDrawn) panel.say(id, (error as Error).message);
        return RETRY_MS;
      }
    });
  }
}

new Dashboard(document.querySelector('main') ?? document.body).draw();
